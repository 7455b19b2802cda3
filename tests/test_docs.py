"""The documented commands run, and the documents name what exists."""

import re
import shlex

import pytest
from support import REPOSITORY, json_lines, write_files

from statecache.config import SETTING_NAMES
from statecache.measure.sample import SAMPLE_CORPUS

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
BOILER = "The boiler is serviced every October."


@pytest.mark.parametrize("page", ["README.md", "docs/commands.md"])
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


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `(\w+)`", (REPOSITORY / "docs/settings.md").read_text(), re.M)
    assert sorted(documented) == sorted(SETTING_NAMES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
