"""The documented commands run, the manual's links resolve, and it stays short."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack

import pytest
import typer
from support import REPOSITORY, json_lines, write_files

from statecache.cli import build_app
from statecache.cli.help import EXAMPLES

REFERENCE = REPOSITORY / "docs/reference.md"
PAGES = [REPOSITORY / "README.md", *sorted({*REPOSITORY.glob("docs/*.md")} - {REFERENCE})]
MAX_WORDS = 14_000
DEMO_DOCUMENTS = REPOSITORY / "src/statecache/assets/demo"
SERVER = "http://127.0.0.1:8750"

# Any documented command that matches none of these must run.
CANNOT_RUN = {
    "installs or builds": r"\b(pip|pipx|uv tool) install |^make (demo|wheel|test|lint)|^\. ",
    "is a benchmark": r"^make bench|^statecache bench|scripts/bench",
    "needs public data sets": r"\bDIR\b",
    "needs a trained model": r"\bruns/",
    "downloads a model": r"--model \w+/|--config \w[\w.]*-",
    "needs a Ray cluster": r"--ray ",
    "needs 256 chunks to calibrate on": r"^statecache calibrate",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands_on(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines += re.findall(r"^\$ (.*)", "".join(blocks(page, "console")), re.M)
    return [command for line in lines if (command := re.sub(r"(^|\s)#.*", "", line).strip())]


def obstacle(command):
    return next((why for why, pattern in CANNOT_RUN.items() if re.search(pattern, command)), None)


def runnable_on(page):
    return [command for command in commands_on(page) if not obstacle(command)]


@pytest.fixture
def user(cli):
    """In a folder with the files that the examples name, and with a tiny model as the default."""
    cli.env = {"STATECACHE_MODEL": str(cli.model), "STATECACHE_EMBEDDER": "none"}
    shutil.copytree(DEMO_DOCUMENTS, cli.folder / "notes")
    row = json_lines({"question": "When is the boiler serviced?", "answer": "every October"})
    files = {
        "notes/history.md": "The station was founded in 1871.",
        "manuals/boiler.md": "The boiler is serviced every October.",
        "archive/menu.txt": "Le café ouvre à midi.".encode("cp850"),
        "questions.jsonl": row,
        "answered.jsonl": row,
    }
    write_files(cli.folder, files)
    return cli


def run(user, command):
    """A line of the shell, in which statecache may stand at the end of a pipe."""
    output = None
    for part in command.replace("~/", "").split(" | "):
        program, *arguments = shlex.split(part)
        if program == "statecache":
            result = user(*arguments, stdin=output)
            assert "error" not in result.stderr
            assert result.stdout or {"-o", "-q", "chat"} & {*arguments}, command
            output = result.stdout
        elif shutil.which(program):
            output = subprocess.check_output([program, *arguments], cwd=user.folder, text=True)
        else:
            pytest.skip(f"{program} is not installed")
    return output


def start_server(user, command, cleanup):
    """On a free port, in place of the documented one. Returns its address."""
    _, *arguments, _ = shlex.split(command)
    process = cleanup.enter_context(user.start(*arguments, "--port", "0", "--json"))
    cleanup.callback(process.terminate)
    return json.loads(process.stdout.readline())["url"]


@pytest.mark.parametrize(
    "page", [it for it in PAGES if runnable_on(it) or blocks(it, "python")], ids=lambda it: it.name
)
def test_the_examples_on_a_page_run(user, page):
    if not re.match(r"statecache encode [~\w]", "".join(runnable_on(page))):  # it assumes a store
        user("encode", "notes")
    with ExitStack() as cleanup:
        url = None
        for command in runnable_on(page):
            if command.endswith("&"):
                url = start_server(user, command, cleanup)
            else:
                output = run(user, command.replace(SERVER, str(url)))
                assert not command.startswith("curl") or "answer" in json.loads(output)
        for code in blocks(page, "python"):
            printed = user(python=("-c", code.replace(SERVER, str(url)))).stdout
            assert (".md" in printed) if ".path" in code else printed


@pytest.mark.parametrize("why", CANNOT_RUN)
def test_the_other_commands_name_options_and_files_that_exist(why):
    commands = [it for page in PAGES for it in commands_on(page) if obstacle(it) == why]
    subcommands = typer.main.get_command(build_app()).commands
    makefile = (REPOSITORY / "Makefile").read_text()
    assert commands
    for command in commands:
        program, name, *_ = words = shlex.split(command)
        paths = [word for word in words if word.startswith(("configs/", "scripts/"))]
        assert all((REPOSITORY / path).exists() for path in paths), command
        if program == "statecache":
            flags = {flag for option in subcommands[name].params for flag in option.opts}
            assert {word for word in words if re.match(r"--?\w", word)} <= flags, command
        elif program == "make":
            assert re.search(rf"^{name}:", makefile, re.M), command
    names = dict.fromkeys(" ".join(it.split()[:2]) for it in commands if "=" not in it.split()[0])
    pytest.skip(f"checked but not run, as it {why}: {', '.join(names)}")


def test_the_examples_in_the_help_run(user):
    need_more = ("choose", "serve", "mcp", "calibrate", "train", "bench", "demo", "doctor")
    for name in (name for name in EXAMPLES if name not in need_more):
        for example in EXAMPLES[name]:
            assert "error" not in user(*shlex.split(example)).stderr


def test_the_help_fits_80_columns_uncut_and_the_shell_completes(cli):
    cli.env = {"COLUMNS": "80"}
    lines = cli("--help").stdout.splitlines()
    assert [line for line in lines[1:] if len(line) > 80 or line.endswith("...")] == []
    cli.env = {"_STATECACHE_COMPLETE": "complete_bash", "COMP_CWORD": "3"}
    cli.env["COMP_WORDS"] = "statecache query --compose pica"
    assert cli().stdout.split() == ["picaso-r", "picaso-s"]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*PAGES, REFERENCE, REPOSITORY / "CHANGELOG.md"], ids=lambda it: it.name
)
def test_links_and_their_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_reference_describes_every_key_of_a_recipe():
    """A key's description is its comment in train/recipe.py."""
    recipes = REFERENCE.read_text().partition("\n## Recipes\n")[2]
    described = dict(re.findall(r"^\| `(\S+)` .*\| (.*) \|$", recipes, re.M))
    assert {"objective", "sources.N.task", "conversion.kv_heads"} <= described.keys()
    assert [key for key, description in described.items() if not description] == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= MAX_WORDS
