"""Line plots, through matplotlib, which is the extra `plot`."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from statecache.files import atomic_write


class Point(NamedTuple):
    x: float
    y: float
    low: float  # with `high`, the band around y
    high: float


def can_plot() -> bool:
    return find_spec("matplotlib") is not None


def draw_lines(
    path: Path,
    lines: Mapping[str, Sequence[Point]],
    *,
    x_label: str,
    y_label: str,
    title: str,
    log_x: bool = False,
    log_y: bool = False,
) -> None:
    """The suffix of `path` gives the format."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    # Labels may hold a user's file names, and the same data must give the same file.
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "same"}):
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        for label, points in lines.items():
            xs, ys, lows, highs = zip(*sorted(points), strict=True)
            [line] = axes.plot(xs, ys, marker="o", markersize=4, label=label)
            if len(xs) == 1:  # which has no band
                axes.vlines(xs, lows, highs, color=line.get_color(), alpha=0.15, linewidth=8)
            axes.fill_between(xs, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xscale="log" if log_x else "linear", yscale="log" if log_y else "linear")
        axes.set(xlabel=x_label, ylabel=y_label, title=title)
        axes.set_xticks(sorted({point.x for points in lines.values() for point in points}))
        axes.minorticks_off()
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False)
        with atomic_write(path) as file:
            figure.savefig(file, format=path.suffix[1:], metadata={"Date": None})
