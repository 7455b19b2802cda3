"""Write docs/reference.md from the program itself. A test fails while it is out of date.

A recipe's key, a task's parameter or a result's field is described by its comment in the source.
"""

import ast
import inspect
import io
import json
import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import cache
from itertools import takewhile
from pathlib import Path
from pkgutil import resolve_name

import msgspec
import msgspec.inspect as kinds
import typer

from statecache.cli import JOBS, build_app
from statecache.cli.help import WIDTH
from statecache.cli.options import COMMON
from statecache.cli.terminal import wrapped
from statecache.errors import Exit, StatecacheError
from statecache.eval import tasks
from statecache.eval.timing import markdown_table
from statecache.settings import SPECS, Scope, Settings, choices_of, flag_name
from statecache.train.recipe import ReaderRecipe, Recipe, RouterRecipe

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
ROOT = typer.main.get_command(build_app())
FIELDS = {field.name: field for field in kinds.type_info(Settings).fields}
UNLIMITED = 1e12  # a bound that is there only to keep infinity out

OPENING = """# Reference

The [commands](#commands), the [settings](#settings), the [exit codes](#exit-codes), the
[fields of results](#results), the [tasks' parameters](#task-parameters) and the
[keys of a recipe](#recipes). `scripts/write_reference.py` generates this page from the program."""

SETTINGS = """## Settings

A setting is taken from the first of these that has it:

1. its flag, such as `--chunk-tokens 128`, or in Python its keyword, `chunk_tokens=128`;
2. the environment, such as `STATECACHE_CHUNK_TOKENS=128`;
3. the TOML file, such as `chunk_tokens = 128`: `--config FILE` or `STATECACHE_CONFIG`, else the
   `statecache.toml` beside the store's folder. Folders that it names are relative to it. A file
   that was found, and not named, cannot set a server, a cluster or a model outside its folder;
4. what the store remembers;
5. the `statecache.toml` in the model's folder, and then its chat template;
6. the default.

An unknown key is an error, and so is a flag that cannot apply, such as `-k` with `--chunk`. An
unknown `STATECACHE_*` variable gets a warning. Settings marked † have no flag. A size is written
like `20G` or `1.5TiB`, and a time like `90s` or `4h`; a bare number is bytes or seconds."""

# The heading of each scope, and what holds for its settings.
SCOPES = {
    Scope.STORE: (
        "Store settings",
        "The first `encode` fixes these. Another value exits 6: use a second `--store`, or `encode "
        "--rebuild`. A chunk's tokens include its separator. `codec_size` is for a state's "
        "Mamba-2 arrays, or with a reader or a transformer for all of a full chunk.",
    ),
    Scope.RUN: (
        "Run settings",
        "These steer one run. `include` and `exclude` are lists. In the environment and the file "
        "they apply only to `encode`, and a string is split at commas; elsewhere it is one glob. "
        "`keep_states` applies to `serve`, `mcp`, `chat`, `query --batch` and Python.",
    ),
    Scope.QUESTION: (
        "Question settings",
        "These may differ from one question to the next. A model may bring other defaults, as the "
        "[reader](../src/statecache/assets/reader/statecache.toml) and "
        "[builtin](../src/statecache/assets/builtin/statecache.toml) do.",
    ),
    Scope.CHOICE: ("Choice settings", "These apply to `choose`."),
    Scope.MACHINE: (
        "Machine settings",
        "A store made on a GPU also works on a CPU. The `auto` back end is `native` on a CPU and "
        "`mamba-ssm` on a GPU, where those can run the model, and else `reference`. Only `native` "
        "has int8 weights, and it has no bf16.",
    ),
}

# The type that each command prints with --json, and the path to it in the output.
RESULTS = {
    "encode": ("ingest.encode:Encoded", ""),
    "query": ("answer:Answer", ""),
    "search": ("answer:Found", ""),
    "choose": ("query.choose:Chosen", ""),
    "status": ("maintain.status:Status", ""),
    "ls": ("maintain.browse:ListedFile", "files.N."),
    "show": ("maintain.browse:Shown", ""),
    "gc": ("maintain.remove:Collected", ""),
    "check": ("maintain.repair:Checked", ""),
    "repair": ("maintain.repair:Repaired", ""),
    "snapshot": ("maintain.snapshot:Snapshot", ""),
    "calibrate": ("ingest.calibrate:CalibrationFile", ""),
    "eval": ("eval.results:Evaluation", ""),
    "doctor": ("maintain.doctor:Report", ""),
    "models": ("maintain.models:ListedModel", "models.N."),
}
JSON_TYPES = {
    kinds.BoolType: "boolean",
    kinds.IntType: "integer",
    kinds.FloatType: "number",
    kinds.StrType: "string",
    kinds.NoneType: "null",
    kinds.ListType: "list",
    kinds.VarTupleType: "list",
    kinds.DictType: "object",
    kinds.StructType: "object",
}


def pages() -> dict[Path, str]:
    blocks = OPENING, *commands(), *settings(), *exit_codes(), *results(), *parameters(), *recipes()
    return {PAGE: "\n\n".join(block.rstrip() for block in blocks) + "\n"}


def commands() -> Iterable[str]:
    yield "## Commands"
    yield markdown_table(
        ["job", "commands"],
        ([job, ", ".join(f"[`{it}`](#{it})" for it in names)] for job, names in JOBS.items()),
    )
    yield paragraph(
        "Every command takes these options, except that `train`, `bench`, `demo` and `models` "
        "have no `--store`. `statecache --install-completion` sets up your shell."
    )
    yield markdown_table(
        ["option", ""],
        (
            [f"`{', '.join(flags)}{f' {metavar}' if metavar else ''}`", description]
            for flags, metavar, description in COMMON.values()
        ),
    )
    for name, command in typer.main.get_command(build_app()).commands.items():
        shared = [it for it in command.params if is_shared(it)]
        for option in shared:
            option.hidden = True
        command.add_help_option = False
        context = typer.Context(command, info_name=f"statecache {name}", terminal_width=WIDTH)
        with redirect_stdout(io.StringIO()):  # which is no terminal, so the help is plain
            text = command.get_help(context)
        yield f"### {name}\n\n```text\n{text}\n```"
        if flags := [f"`{it.opts[0]}`" for it in shared if it.name in SPECS]:
            yield paragraph(f"[Settings](#settings) with a flag here: {', '.join(flags)}.")


def is_shared(option: typer.core.TyperOption) -> bool:
    """A command's own option may have a setting's name, and another meaning."""
    spec = SPECS.get(option.name)
    return option.name in COMMON or bool(
        spec and option.metavar == spec.metavar and option.help.startswith(spec.help)
    )


def settings() -> Iterable[str]:
    yield SETTINGS
    flags = {
        flag for command in ROOT.commands.values() for it in command.params for flag in it.opts
    }
    for scope in Scope:
        heading, about = SCOPES[scope]
        yield f"### {heading}\n\n{paragraph(about)}"
        rows = (
            [
                f"`{name}`{'†' * (flag_name(name) not in flags)}",
                literal(FIELDS[name].default),
                listed(choices_of(name)) or values(FIELDS[name].type),
                it.help,
            ]
            for name, it in SPECS.items()
            if it.scope is scope
        )
        yield markdown_table(["setting", "default", "values", ""], rows)


def exit_codes() -> Iterable[str]:
    yield "## Exit codes"
    yield paragraph(
        'With `--json`, a failure prints `{"error": {"code", "message"}}`. In Python, a '
        "`StatecacheError` has the same `code` and `exit_code`; only Python gives `cancelled`."
    )
    codes = {
        status: sorted({it.code for it in errors() if it.exit_code is status}) for status in Exit
    }
    rows = ([f"{it:d}", listed(codes[it]), it.meaning] for it in Exit)
    yield markdown_table(["exit", "`error.code`", "meaning"], rows)


def errors(base: type[StatecacheError] = StatecacheError) -> list[type[StatecacheError]]:
    return [base, *(it for kind in base.__subclasses__() for it in errors(kind))]


def results() -> Iterable[str]:
    yield "## Results"
    yield paragraph(
        "These are the fields that `--json` prints. `N` stands for a place in a list, and `NAME` "
        "for a key. [asking.md](asking.md#json) explains those of an answer. `rm` prints only "
        "`documents.removed`."
    )
    for command, (struct, path) in RESULTS.items():
        fields = nested_fields(resolve_name(f"statecache.{struct}"), path)
        rows = ([f"`{name}`", json_type(field.type), comment] for name, field, comment in fields)
        yield f"### The result of {command}"
        yield markdown_table(["field", "type", ""], rows)


def parameters() -> Iterable[str]:
    yield "## Task parameters"
    yield paragraph(
        "`eval --set` takes these. A default that is a list gives a row for each of its values."
    )
    sharing = defaultdict(list)
    for task_name, (struct, _) in tasks.TASKS.items():
        task = resolve_name(f"{tasks.__name__}.{struct}")
        for name, field, comment in nested_fields(task):
            default = literal(task.defaults.get(name, field.default))
            sharing[f"`{name}`", default, values(field.type), comment].append(task_name)
    rows = ([name, listed(names), *rest] for (name, *rest), names in sorted(sharing.items()))
    yield markdown_table(["parameter", "tasks", "default", "values", ""], rows)


def recipes() -> Iterable[str]:
    yield "## Recipes"
    yield paragraph(
        "The keys of a [recipe](training.md) are named here as `train --set` takes them. In the "
        "file, `batches.chunks` is `chunks` in `[batches]`, and `sources.N.files` is `files` in "
        "the Nth `[[sources]]`, counting from 0."
    )
    yield recipe_keys(Recipe)
    yield "### A reader's recipe"
    yield recipe_keys(ReaderRecipe)
    yield "### A router's recipe"
    yield recipe_keys(RouterRecipe)


def recipe_keys(recipe: type) -> str:
    rows = (
        [f"`{name}`", "required" if it.required else literal(it.default), values(it.type), comment]
        for name, it, comment in nested_fields(recipe)
    )
    return markdown_table(["key", "default", "values", ""], rows)


def nested_fields(struct: type, path: str = "") -> Iterable[tuple[str, kinds.Field, str]]:
    """Each with its path and its comment. Those that have fields of their own come last."""
    fields = kinds.type_info(struct).fields
    for field in sorted(fields, key=lambda it: isinstance(element(it.type)[0], kinds.StructType)):
        name, (kind, step) = path + field.encode_name, element(field.type)
        yield name, field, comments(struct)[field.name]
        if isinstance(kind, kinds.StructType):
            yield from nested_fields(kind.cls, f"{name}{step}.")


def element(kind: kinds.Type) -> tuple[kinds.Type, str]:
    """What an optional value, a list or a dict holds, and the step that this adds to a path."""
    match kind:
        case kinds.UnionType():
            return element(kind.types[0])
        case kinds.ListType() | kinds.VarTupleType():
            return kind.item_type, ".N"
        case kinds.DictType():
            return kind.value_type, ".NAME"
    return kind, ""


@cache
def comments(struct: type) -> dict[str, str]:
    """Of each field: the comment after it, or else the one on the lines above it."""
    if struct is msgspec.Struct:
        return {}
    source, found = inspect.getsource(struct), dict(comments(struct.__base__))
    lines = [line.strip() for line in source.splitlines()]
    for node in ast.parse(source).body[0].body:
        if isinstance(node, ast.AnnAssign):
            above = [*takewhile(lambda it: it.startswith("#"), reversed(lines[: node.lineno - 1]))]
            after = lines[node.end_lineno - 1].partition("  # ")[2]
            found[node.target.id] = after or " ".join(it.lstrip("# ") for it in reversed(above))
    return found


def literal(default: object) -> str:
    is_unset = default in (None, "", (), math.inf, msgspec.NODEFAULT)
    return "" if is_unset else f"`{json.dumps(default)}`"


def values(kind: kinds.Type) -> str:
    kind, step = element(kind)
    if step == ".N":
        return f"a list: {each}" if (each := values(kind)) else "a list"
    if isinstance(kind, kinds.LiteralType):
        return listed(kind.values)
    if not isinstance(kind, kinds.IntType | kinds.FloatType):
        return ""
    limits = {"≥": kind.ge, ">": kind.gt, "≤": kind.le, "<": kind.lt}
    return ", ".join(f"{sign} {it:g}" for sign, it in limits.items() if it not in (None, UNLIMITED))


def json_type(kind: kinds.Type) -> str:
    if isinstance(kind, kinds.UnionType):
        return " or ".join(map(json_type, kind.types))
    return listed(kind.values) if isinstance(kind, kinds.LiteralType) else JSON_TYPES[type(kind)]


def listed(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def paragraph(text: str) -> str:
    return "\n".join(wrapped(text, 100))


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
