"""Which rows a table has: every combination of the values that are listed.

A flag comes first, then a plan file, then STATECACHE_* and the settings file, then the task's
defaults, then the model's.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import msgspec

from statecache.compose.methods import method_named
from statecache.errors import UsageError
from statecache.eval import tasks
from statecache.eval.tasks.task import ChoiceTask, RetrievalTask, Task
from statecache.query.choose import ENGINE_SETTINGS
from statecache.query.select import LEARNED
from statecache.settings import (
    NO_EMBEDDER,
    NO_RERANKER,
    RUN_SETTINGS,
    SETTING_NAMES,
    TEXT_METHODS,
    Values,
)
from statecache.settings.overrides import Overrides, check_settings, read_toml

_TEMPORARY_STORE = {"path": None, "on_miss": "encode"}  # whatever the user's settings say
_NO_CONTEXT = {"compose": "none", "decode": "free", "k": 0}
RETRIEVAL_SETTINGS = ("k", "candidates")
# In these, a comma makes no list.
_FREE_TEXT = ("prefix", "separator", "template", "choice_template", "stop", "path", "exclude")


class Variant(NamedTuple):
    """What one row measures."""

    task: Task
    settings: Values  # here k may be 0, for no context

    def overrides(self, configured: Values) -> Overrides:
        """Not as flags, since a setting that suits only some rows is no error in the others."""
        valid = {name: value for name, value in self.settings.items() if (name, value) != ("k", 0)}
        return Overrides(configured={**configured, **valid})


class Plan(NamedTuple):
    name: str  # of the task, or of the plan's file
    task: str
    variants: list[Variant]
    configured: Values


def make_plan(task_or_file: str, flags: Values, configured: Values) -> Plan:
    """A plan file names a `task`; its other keys hold for each of its `[[rows]]`, if it has any."""
    name = task = task_or_file
    configured = Overrides(configured=configured).for_asking().configured
    blocks: list[Values] = [{}]
    if task_or_file.endswith(".toml"):
        name, (task, blocks) = Path(task_or_file).stem, _read_plan(Path(task_or_file))
    if task not in tasks.TASKS:
        raise UsageError(f"{task} is not a task: use a .toml plan, or {', '.join(tasks.TASKS)}")
    task_type: type[Task] = resolve_name(f"{tasks.__name__}.{tasks.TASKS[task][0]}")

    defaults = {key: value for key, value in task_type.defaults.items() if key not in configured}
    variants: list[Variant] = []
    for block in blocks:
        grid = {**defaults, **block, **flags}
        given = Overrides(grid)
        given.forbid(*RUN_SETTINGS, because="to `eval`")
        if not task_type.uses_user_store:
            given.forbid("path", "exclude", because=f"to {task}, whose documents have no paths")
        if not issubclass(task_type, RetrievalTask):
            given.forbid(*RETRIEVAL_SETTINGS, because=f"to {task}, which retrieves nothing")
        for values in _combinations(grid):
            if (variant := _variant(task_type, values)) not in variants:
                variants.append(variant)
    if not task_type.may_decline:
        configured = {"min_confidence": 0.0, **configured}
    if not task_type.uses_user_store:
        configured = {**configured, **_TEMPORARY_STORE}
    plan = Plan(name, task, variants, configured)
    _refuse_unused_flags(plan, flags)
    return plan


def _refuse_unused_flags(plan: Plan, flags: Values) -> None:
    given = Overrides(flags)
    rows = [variant.overrides(plan.configured).resolve() for variant in plan.variants]
    if not any(row.weighting in LEARNED or row.reranker != NO_RERANKER for row in rows):
        given.forbid("candidates", because="without --reranker or a learned --weighting")
    for name in ("weighting", "normalise", "reread"):
        is_neutral = flags.get(name) in (None, False, "0", "uniform")
        if not is_neutral and all(row.compose in TEXT_METHODS for row in rows):
            given.forbid(name, because="to a method that uses no states")
    if not plan.variants[0].task.uses_user_store:
        given.forbid("on_miss", because=f"to {plan.task}, whose states are made on demand")
        if any((row.retriever, row.embedder) == ("dense", NO_EMBEDDER) for row in rows):
            raise UsageError("dense retrieval needs an embedder: add --retriever bm25")


def _read_plan(path: Path) -> tuple[str, list[Values]]:
    shared = read_toml(path)
    try:
        task = msgspec.convert(shared.pop("task", None), str)
        blocks = msgspec.convert(shared.pop("rows", []), list[dict[str, Any]])
    except msgspec.ValidationError as error:
        raise UsageError(f'{path} needs task = "NAME", and any rows as [[rows]]') from error
    return task, [shared | block for block in blocks] or [shared]


def _combinations(grid: Values) -> Iterator[dict[str, Any]]:
    def listed(name: str, value: object) -> list[Any]:
        if value == []:
            raise UsageError(f"{name} is an empty list: give it a value")
        if isinstance(value, str) and name not in _FREE_TEXT:
            return [part.strip() for part in value.split(",")]
        return value if isinstance(value, list) else [value]

    for values in product(*map(listed, grid, grid.values())):
        yield dict(zip(grid, values, strict=True))


def _variant(task_type: type[Task], values: dict[str, Any]) -> Variant:
    fields = task_type.__struct_fields__
    if unknown := [name for name in values if name not in (*SETTING_NAMES, *fields)]:
        theirs = f"this task's are {', '.join(fields)}" if fields else "this task has none"
        raise UsageError(f"{unknown[0]} is neither a setting nor a parameter: {theirs}")
    parameters = {name: values.pop(name) for name in fields if name in values}
    try:
        task = msgspec.convert(parameters, task_type, strict=False)
    except msgspec.ValidationError as error:
        reason = str(error).replace("`", "").replace("$.", "")
        raise UsageError(f"a parameter is wrong ({reason}): see docs/reference.md") from error

    no_context = _NO_CONTEXT if str(values.get("k")) == "0" else {}
    settings = check_settings(values | {"k": 1} if no_context else values, "the table")
    engine = ENGINE_SETTINGS if isinstance(task, ChoiceTask) and task.orders else {}
    return Variant(task, _canonical({**engine, **settings, **no_context}))


def _canonical(settings: Values) -> Values:
    """Rows that differ only in what their method ignores become equal, and are run once."""
    neutral: dict[str, Any] = {}
    if "compose" in settings and not method_named(settings["compose"]).weights:
        neutral["weighting"] = "uniform"
    if settings.get("compose") in TEXT_METHODS:
        neutral |= {"normalise": False, "reread": 0}
    if {**settings, **neutral}.get("weighting", "retriever") != "retriever":
        settings = {name: value for name, value in settings.items() if name != "gamma"}
    return {name: neutral.get(name, value) for name, value in settings.items()}
