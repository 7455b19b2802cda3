"""`--path`, `--exclude`, and the globs of `ls` and `rm`."""

import json

import pytest
from support import Cli, json_lines, write_files

import statecache

NAMES = ["a.md", "b.js", "drafts/a.md", "node.js/c.md", "sea/drafts/d.md", "sea/e.md"]
FILES = {name: f"The ferry number {at}." for at, name in enumerate(NAMES)}


@pytest.fixture(scope="module")
def stocked(tmp_path_factory, tiny_model, tiny_embedder, forker):
    cli = Cli(tmp_path_factory.mktemp("globs"), tiny_model, embedder=tiny_embedder, forker=forker)
    cli.encode(FILES)
    return cli


def paths(result):
    return sorted(source.path for source in result.sources)


def test_a_path_is_a_glob_or_a_folder(stocked):
    sea = ["sea/drafts/d.md", "sea/e.md"]
    folders = ("sea", "sea/", "./sea", "docs/sea/", f"{stocked.folder}/docs/sea", "s*/")
    others = {"*.js": ["b.js"], "docs": NAMES, "a.md": ["a.md"], "se": [], "": [], "/": []}
    others |= {".": NAMES, "./": NAMES}
    with statecache.open_store(stocked.store, k=9) as cache:
        for glob, wanted in (dict.fromkeys(folders, sea) | others).items():
            assert paths(cache.search("ferry", path=glob)) == wanted, glob


def test_exclude_leaves_out_what_it_would_in_encode(stocked):
    left_out = {
        "drafts/": ["drafts/a.md", "sea/drafts/d.md"],
        "**/drafts": ["drafts/a.md", "sea/drafts/d.md"],
        "/drafts": ["drafts/a.md"],
        "docs/drafts": ["drafts/a.md"],
        "a.md": ["a.md", "drafts/a.md"],
        "sea/*": ["sea/drafts/d.md", "sea/e.md"],
        "*.js": ["b.js", "node.js/c.md"],
        "": [],
    }
    with statecache.open_store(stocked.store, k=9) as cache:
        for glob, gone in left_out.items():
            assert paths(cache.search("ferry", exclude=glob)) == sorted({*NAMES} - {*gone}), glob
        narrower = cache.using(exclude="sea")
        assert paths(narrower.query("ferry?", exclude=["*.js", "drafts"])) == ["a.md"]
    assert "leaves no document" in stocked("search", "ferry", "--exclude", "*").stderr
    assert "at most 100" in stocked.fails("search", "ferry", "--exclude", "[" * 5000, exit=2)
    assert "--chunk" in stocked.fails("query", "ferry", "--exclude", "a", "--chunk", "a", exit=2)


def test_excluded_chunks_do_not_use_up_k_and_a_copy_elsewhere_is_still_found(cli):
    crowd = json_lines(*({"text": f"ferry ferry {n}"} for n in range(100)))
    copies = dict.fromkeys(("a/x.txt", "b/x.txt"), "A long note that names a ferry once.")
    cli.encode(copies | {"crowd.jsonl": crowd}, "--max-state-size", "0")
    assert cli.paths("ferry", "-k", "1", "--exclude", "*.jsonl", "--exclude", "a") == ["b/x.txt"]


def test_a_configured_exclude_is_for_encode_alone(stocked, tmp_path):
    config = write_files(tmp_path, {"s.toml": 'exclude = ["*.md"]\nk = 9'}) / "s.toml"
    assert sorted(stocked.paths("ferry", "--config", config)) == NAMES


@pytest.mark.parametrize("command", ["search", "query"])
def test_the_rows_of_a_batch_add_their_own_exclusions(stocked, command):
    rows = json_lines(
        {"id": 1, "question": "ferry", "exclude": ["*.js", "drafts"]},
        {"question": "ferry", "exclude": 7},
        {"question": "ferry", "path": "a.md"},
    )
    stocked(command, "--batch", "-", "--exclude", "sea", "-o", "out", stdin=rows, exit=3)
    first, bad, last = map(json.loads, (stocked.folder / "out").read_text().splitlines())
    assert (first["id"], [source["path"] for source in first["sources"]]) == (1, ["a.md"])
    assert bad["error"]["message"].startswith("line 2: ")
    assert sorted(source["path"] for source in last["sources"]) == NAMES[:4]


def test_rm_removes_what_ls_lists_unless_a_file_is_called_so(cli):
    cli.encode(FILES | {"[ab].md": "Brackets."})

    def listed(*glob):
        return [file["path"] for file in cli.json("ls", *glob)["files"]]

    assert "no document matches" in cli.fails("rm", "b.js", "*.txt", exit=1)
    below = Cli(cli.folder / "docs/sea", cli.model, forker=cli.forker)
    assert "also matches" in below.fails("rm", "*.md", exit=1)
    assert listed("*drafts/") == ["drafts/a.md", "sea/drafts/d.md"]
    assert cli.json("rm", "*drafts/", "[ab].md")["documents"]["removed"] == 3
    cli("encode")
    assert listed() == ["a.md", "b.js", "node.js/c.md", "sea/e.md"]


def test_rm_takes_no_more_than_its_glob_means_where_it_is_run(cli):
    write_files(cli.folder, {"other/f.md": "Another source."})
    cli.encode(FILES | {"docs/g.md": "A folder of the same name.", "[ab].md": "Brackets."}, "other")
    inside = Cli(cli.folder / "docs", cli.model, forker=cli.forker)
    assert inside.json("rm", "docs/*", "[ab].md")["documents"]["removed"] == 2
    for name in ("docs/*", "[ab].md", "*.md"):  # the first two have just been removed
        inside.fails("rm", name, exit=1)
    Cli(cli.folder / "other", cli.model, forker=cli.forker).fails("rm", "docs/*", exit=1)
    assert inside.json("rm", f"{cli.folder}/other/*.md")["documents"]["removed"] == 1
    assert cli.json("rm", "docs/*.js")["documents"]["removed"] == 1
    assert len(cli.json("ls")["files"]) == len(NAMES) - 1


def test_an_exclusion_that_excludes_nothing_is_not_silent(stocked):
    warnings = stocked("search", "ferry", "--exclude", "drafts/d.md", "--exclude", "sea").stderr
    assert "--exclude drafts/d.md matches no document: did you mean '*/drafts/d.md'?" in warnings
    assert "--exclude sea" not in warnings


def test_eval_says_when_a_path_matches_nothing(stocked):
    row = {"question": "ferry?", "answer": "ferry", "path": "e.md"}
    write_files(stocked.folder, {"own.jsonl": json_lines(row)})
    warnings = stocked("eval", "own", "--data", "own.jsonl", "--path", "land").stderr
    assert "no document matches --path land" in warnings
    assert "did you mean '*/e.md'?" in warnings
    table = stocked.json("eval", "own", "--data", "own.jsonl", "--exclude", "sea", "--exclude", "a")
    assert [row["settings"]["exclude"] for row in table["rows"]] == [["sea", "a"]]
