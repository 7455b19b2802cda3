"""The progress bar. It has a module to itself because importing rich is slow."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console
from rich.text import Text

from statecache.progress import Advance


class _Rate(progress.ProgressColumn):
    def render(self, task: progress.Task) -> Text:
        speed, unit = task.speed or 0, task.fields["unit"]
        rate = f"{speed:,.{0 if speed >= 10 else 1}f}"
        of = unit if task.total is None else f"of {task.total:,.0f}"
        return Text(f"{task.completed:,.0f} {of}, {rate} {unit}/s", "progress.data.speed")


@contextmanager
def progress_bar(title: str, total: int | None, unit: str) -> Iterator[Advance]:
    columns = [progress.TextColumn(title), progress.BarColumn(bar_width=12), _Rate()]
    if total is not None:
        columns += [progress.TimeRemainingColumn(), progress.TextColumn("left")]
    bar = progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    with bar:
        yield partial(bar.advance, bar.add_task(title, total=total, unit=unit))
