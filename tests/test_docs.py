"""The documented commands run, and the documents name what exists."""

import re
import runpy
import shlex

import pytest
import typer
from support import REPOSITORY, json_lines, write_files

from statecache.cli import build_app
from statecache.cli.examples import EXAMPLES
from statecache.sample import SAMPLE_CORPUS
from statecache.settings import SETTING_NAMES

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
BOILER = "The boiler is serviced every October."


@pytest.mark.parametrize(
    "page", ["README.md", "docs/commands.md", "docs/codec.md", "docs/scale.md"]
)
def test_the_commands_on_a_page_run(cli, minilm, page):
    questions = json_lines({"question": "When is the boiler serviced?"})
    notes = {"notes/history.md": (SAMPLE_CORPUS / "history.md").read_text()}
    write_files(cli.folder, notes | {"manuals/boiler.md": BOILER, "questions.jsonl": questions})
    text = (REPOSITORY / page).read_text()
    commands = re.findall(
        r"^statecache ([^#>\n]*)", "".join(re.findall(r"```sh(.*?)```", text, re.S)), re.M
    )
    assert commands
    for command in commands:
        assert cli(*shlex.split(command.replace("~/", ""))).stdout or "-o" in command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_that_is_too_long_to_run_here_has_options_and_files_that_exist(page):
    blocks = "".join(re.findall(r"```(?:sh|console)(.*?)```", page.read_text(), re.S))
    commands = typer.main.get_command(build_app()).commands
    for line in re.findall(r"^(?:\$ )?statecache (.*)", blocks.replace("\\\n", ""), re.M):
        name, *words = (word.strip("[]") for word in shlex.split(line, comments=True))
        flags = {flag for option in commands[name].params for flag in option.opts}
        assert {word for word in words if re.match(r"--?\w", word)} <= flags
        assert all((REPOSITORY / word).exists() for word in words if word.startswith("configs/"))


def test_the_examples_in_the_help_run(cli, minilm):
    need_more = ("choose", "serve", "mcp", "calibrate", "train", "bench", "demo", "doctor")
    row = {"question": "When is the boiler serviced?", "answer": "every October"}
    files = {"notes/history.md": "Founded in 1871.", "manuals/boiler.md": BOILER}
    write_files(
        cli.folder, files | dict.fromkeys(("questions.jsonl", "answered.jsonl"), json_lines(row))
    )
    for name in (name for name in EXAMPLES if name not in need_more):
        for example in EXAMPLES[name]:
            assert "error" not in cli(*shlex.split(example)).stderr


def test_the_python_example_runs(cli, minilm):
    write_files(cli.folder, {"notes/history.md": (SAMPLE_CORPUS / "history.md").read_text()})
    [code] = re.findall(r"```python(.*?)```", (REPOSITORY / "docs/python.md").read_text(), re.S)
    assert "history.md" in cli(python=("-c", code)).stdout


def test_the_reference_and_the_settings_are_the_programs_own():
    script = runpy.run_path(str(REPOSITORY / "scripts/write_reference.py"))
    for page, text in script["pages"]().items():
        assert page.read_text() == text, "run scripts/write_reference.py"


def test_the_help_fits_80_columns_uncut_and_the_shell_completes(cli):
    cli.env = {"COLUMNS": "80"}
    lines = cli("--help").stdout.splitlines()
    assert [line for line in lines[1:] if len(line) > 80 or line.endswith("...")] == []
    cli.env = {"_STATECACHE_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    cli.env["COMP_WORDS"] = "statecache query --compose pica"
    assert cli().stdout.split() == ["picaso-r", "picaso-s"]


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `(\w+)`", (REPOSITORY / "docs/settings.md").read_text(), re.M)
    assert sorted(documented) == sorted(SETTING_NAMES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
