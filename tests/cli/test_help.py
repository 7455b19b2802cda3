"""The help, the reference page that is made from it, and the advice for a missing extra."""

import re
import runpy

import pytest
import typer
from support import REPOSITORY, write_files

from statecache.cli import COMMANDS, JOBS, build_app
from statecache.errors import Exit, StatecacheError, needing_extra
from statecache.settings import SETTING_NAMES

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; import statecache.__main__"


def sections(text):
    """The first word of each row, by heading."""
    found = re.findall(r"^(\S.*):\n((?: .*\n?)+)", text, re.M)
    return {heading: re.findall(r"^  ([^\s,]+)", rows, re.M) for heading, rows in found}


def test_the_commands_are_grouped_by_job(cli):
    shown = sections(cli("--help").stdout)
    assert {job: shown[job] for job in JOBS} == {job: [*names] for job, names in JOBS.items()}


@pytest.mark.parametrize(
    ("command", "everyday", "heading", "rare"),
    [("encode", "--rebuild", "Storage", "--codec"), ("query", "-k", "Hardware", "--backend")],
)
def test_examples_and_a_few_everyday_options_come_first(cli, command, everyday, heading, rare):
    shown = sections(cli(command, "--help").stdout)
    assert [*shown][:3] == ["Examples", "Arguments", "Options"]
    assert everyday in shown["Options"]
    assert len(shown["Options"]) < 10
    assert rare in shown[heading]


def test_every_help_has_all_its_options_in_80_plain_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    root = typer.main.get_command(build_app())
    for name, command in {"": root, **root.commands}.items():
        text = command.get_help(typer.Context(command, info_name=f"statecache {name}"))
        assert max(map(len, text.splitlines())) <= 80
        assert "\x1b" not in text
        listed = {term for terms in sections(text).values() for term in terms}
        options = (it for it in command.params if it.param_type_name == "option")
        assert {min(it.opts, key=len) for it in options} <= listed


def test_the_reference_is_current_and_complete():
    script = runpy.run_path(str(REPOSITORY / "scripts/write_reference.py"))
    [(page, text)] = script["pages"]().items()
    assert page.read_text("utf-8") == text, "run scripts/write_reference.py"
    commands, settings, exits = re.split(r"(?m)^## (?:Settings|Exit codes)$", text)
    assert re.findall(r"(?m)^### (\w+)", commands) == [*COMMANDS]
    assert commands.count("--debug") == 1
    assert re.findall(r"(?m)^\| `(\w+)`", settings) == [*SETTING_NAMES]
    assert [*map(int, re.findall(r"(?m)^\| (\d+) ", exits))] == [*Exit]


@pytest.mark.parametrize(
    ("arguments", "exit", "phrase"),
    [
        (["train", REPOSITORY / "configs/train/adapt.toml", "-o", "run"], 1, "statecache[torch]"),
        (["train", "bad.toml", "-o", "run"], 2, "bad.toml"),
        (["choose", "a?", "-c", "b", "-c", "c", "--model", "absent"], 1, "statecache[torch]"),
        (["choose", "a?", "-c", "b"], 2, "at least two"),
    ],
    ids=["train", "bad recipe", "choose", "one option"],
)
def test_without_torch_the_arguments_are_checked_and_then_its_extra_is_named(
    cli, arguments, exit, phrase
):
    write_files(cli.folder, {"bad.toml": "steps ="})
    message = cli(*arguments, python=("-c", WITHOUT_TORCH), exit=exit).stderr
    assert phrase in message
    assert "unexpected" not in message
    assert not (cli.folder / "run").exists()


def test_the_advice_for_an_extra_suits_every_installer():
    with pytest.raises(StatecacheError) as raised, needing_extra("serve"):
        raise ModuleNotFoundError(name="uvicorn.config")
    assert str(raised.value).startswith("uvicorn is not installed")
    assert all(it in str(raised.value) for it in ("'.[serve]'", "[serve] @ URL", "pipx", "uv tool"))
