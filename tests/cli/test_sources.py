"""Which files a store reads, and looking at them: patterns, stdin, `ls`, `show` and `rm`."""

import subprocess

from support import json_lines, write_files

import statecache

FERRY = "The ferry leaves at dawn."


def listed(cli, *glob):
    return [file["path"] for file in cli.json("ls", *glob)["files"]]


def alike(*names):
    return dict.fromkeys(names, FERRY)


def test_gitignore_leaves_out_what_git_does(cli):
    names = (
        "a.txt a.log keep.log top.md b/top.md b/a.log b/c.txt b/d/e.txt build/f.txt b/build/g.txt"
    )
    write_files(cli.folder / "docs", alike(*names.split(), "outer.txt", "deep/x/y.txt"))
    ignores = {
        ".gitignore": "outer.txt\n/docs/deep/**/y.txt\n",
        "docs/.gitignore": "\ufeff*.log\r\n!keep.log\r\n/top.md\r\nbuild/\r\n# note\r\n!\r\nbad\\",
        "docs/b/.gitignore": "!a.log\nd\n",
    }
    write_files(cli.folder, ignores)
    subprocess.run(["git", "init", "--quiet"], cwd=cli.folder, check=True)
    git = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore", "docs"]
    kept = subprocess.run(git, cwd=cli.folder, capture_output=True, text=True).stdout.split()
    cli.encode({})
    assert [f"docs/{path}" for path in listed(cli)] == [p for p in kept if "/." not in p]
    assert len(listed(cli)) == 5

    assert cli.encode({"b/.gitignore": "c.txt"})["documents"]["removed"] == 2
    assert "b/d/e.txt" in listed(cli)
    cli("encode", "docs/a.log", "docs/build")  # what is named is read
    assert {"a.log", "f.txt"} < set(listed(cli))


def test_patterns_are_remembered_with_their_source_and_standing_ones_add_to_them(cli):
    cli.encode(
        alike("a.md", "b.txt", "drafts/c.md", "x/d.md"), "--include=*.md", "--exclude=drafts"
    )
    cli("encode", write_files(cli.folder / "more", alike("e.txt", "drafts/f.md")))
    cli.encode(alike("new.md", "new.txt"))
    assert listed(cli) == ["a.md", "new.md", "x/d.md", "drafts/f.md", "e.txt"]

    write_files(cli.folder, {"statecache.toml": 'exclude = ["x/", "e.*"]'})
    cli("encode")
    assert listed(cli) == ["a.md", "new.md", "drafts/f.md"]
    cli.env = {"STATECACHE_EXCLUDE": "new.*,f.md"}
    cli("encode", "docs", "--include", "", "--exclude", "")
    assert listed(cli) == ["a.md", "b.txt", "drafts/c.md", "x/d.md", "e.txt"]


def test_in_python_a_string_is_one_pattern_whatever_its_commas(cli):
    files = {name: f"{FERRY} See {name}" for name in ("a,b.md", "c,d.md", "b.md", "d.md")}
    docs = write_files(cli.folder / "docs", files)
    statecache.encode(docs, cli.store, model=cli.model, embedder="none", exclude="a,b.md")
    assert listed(cli) == ["b.md", "c,d.md", "d.md"]
    with statecache.open_store(cli.store) as cache:
        found = cache.search("ferry", exclude="c,d.md")
    assert {source.path for source in found.sources} == {"b.md", "d.md"}


def test_a_folder_with_patterns_of_its_own_is_not_read_twice(cli):
    cli.encode(alike("a.txt", "sub/b.txt", "sub/c.md"))
    assert cli.json("encode", "docs/sub", "--include=*.md")["tokens"] == 0
    assert listed(cli) == ["a.txt", "c.md"]


def test_what_was_left_out_never_comes_back_by_a_side_door(cli):
    files = alike("a.md", "private/b.md", "sub/c.md", "sub/draft.md", "sub/old.md", "sub/secret.md")
    write_files(cli.folder, {"my.toml": 'exclude = "private"'})
    cli.encode(files, "--config", "my.toml", "--exclude", "draft*")
    cli("encode", "--exclude", "sub/old.md")
    cli("rm", "sub/secret.md")
    cli("encode", "docs/sub", "--include", "*.md")
    assert listed(cli) == ["a.md", "c.md"]
    assert "--exclude=private --exclude=draft*" in cli("status").stdout


def test_an_absent_source_is_not_merged_away(cli):
    write_files(cli.folder, alike("docs/a.txt", "docs/nas/b.txt"))
    cli("encode", "docs/nas", "--model", cli.model, "--embedder", "none")
    (cli.folder / "docs/nas/b.txt").unlink()
    cli("encode", "docs", exit=1)
    assert listed(cli) == ["a.txt", "b.txt"]


def test_another_text_field_has_the_rows_read_again(cli):
    cli.encode({"r.jsonl": json_lines({"text": "ferry", "body": "puffin"})})
    cli("encode", "--text-field", "body")
    cli("encode")
    assert (cli.paths("ferry"), cli.paths("puffin")) == ([], ["r.jsonl"])
    cli.encode({"s.jsonl": json_lines({"body": "eel"})})
    cli("rm", "s.jsonl")
    assert cli.json("encode", "docs/s.jsonl")["documents"]["added"] == 1


def test_an_encoding_is_remembered_with_its_source_and_has_its_files_read_again(cli):
    def text(name):
        return cli.json("show", name)["chunks"][0]["text"]

    greek = "Πλοίο φεύγει."
    cli.encode({"a.txt": greek.encode("cp737"), "b.txt": "Café."}, "--encoding", "cp437")
    assert text("a.txt") != greek
    assert cli.json("encode", "docs", "--encoding", "CP737")["chunks"]["encoded"] == 1
    cli.encode({"c.txt": f"{greek}!".encode("cp737")})
    assert [*map(text, ("a.txt", "b.txt", "c.txt"))] == [greek, "Café.", f"{greek}!"]
    assert "--encoding=cp737" in cli("status").stdout
    cli("encode", "--encoding", "", exit=None)
    assert cli.json("status")["rules"] == {}
    for wrong in ("klingon", "base64"):
        assert "such as cp1252" in cli.fails("encode", "--encoding", wrong, exit=2)


def test_every_run_says_which_kinds_it_passed_over(cli):
    first = cli.encode(alike("a.txt", "b.png", "x/c.PNG", "d.tar.gz", "e.log"), "--exclude=*.log")
    counts = {"reasons": {"pattern": 1, "kind": 3}, "kinds": {".png": 2, ".tar.gz": 1}}
    assert first["left_out"] == cli.json("encode")["left_out"] == counts | {"paths": None}
    assert "2 .png, 1 .tar.gz" in cli("encode").stderr


def test_what_is_removed_stays_out_until_it_is_named_again(cli):
    cli.encode(alike("a.txt", "sub/b.txt", "sub/c.txt") | {"secret.txt": "The password."})
    assert cli.json("rm", "secret.txt", "docs/sub")["documents"]["removed"] == 3
    assert cli.paths("password") == []
    cli("encode", "docs/sub")
    assert listed(cli) == ["a.txt", "sub/b.txt", "sub/c.txt"]
    cli.encode({"secret.txt": "The new password."})
    assert cli.paths("password") == []
    cli("encode", "docs/secret.txt")
    assert cli.paths("password") == ["secret.txt"]
    assert len(cli.json("status")["sources"]) == 1


def test_a_name_that_could_mean_two_files_removes_neither(cli):
    cli.encode(alike("a.txt", "b.txt"))
    cli("encode", write_files(cli.folder / "more", alike("a.txt")))
    assert "whole path" in cli.fails("rm", "b.txt", "a.txt", exit=1)
    assert listed(cli) == ["a.txt", "b.txt", "a.txt"]


def test_stdin_is_kept_and_replaced_only_by_name(cli):
    tiny = ("--model", cli.model, "--embedder", "none")
    cli("encode", "-", *tiny, stdin=FERRY)
    cli("encode", "-", stdin=json_lines({"text": "Rats."}, {"text": "Eels."}))
    for log in ("Monday", "Tuesday"):
        cli("encode", "-", "--name", "log.md", stdin=log)
    moved = cli.store.rename(cli.folder / "moved")
    cli.env = {"STATECACHE_STORE": str(moved)}
    assert cli.json("encode")["documents"]["unchanged"] == 4
    assert (cli.paths("monday"), cli.paths("tuesday")) == ([], ["log.md"])
    assert "  log.md\n" in cli("ls").stdout
    cli("rm", "log.md")
    assert len(list((moved / "piped").iterdir())) == 2
    assert "nothing to read" in cli.fails("encode", "-", exit=1)
    for wrong in (["-", "--name=../a.md"], ["--name=a.md"], ["-", "--dry-run"]):
        cli.fails("encode", *wrong, exit=2)


def test_an_archive_or_a_web_address_is_refused_with_what_to_do(cli):
    (cli.folder / "manual.tar.gz").write_bytes(b"packed")
    assert "unpack it" in cli.fails("encode", "manual.tar.gz", exit=1)
    assert "download" in cli.fails("encode", "https://example.org/manual.html", exit=1)


def test_ls_and_show_tell_what_the_store_holds(cli):
    files = {"a.txt": f"{FERRY}\n\nThe \u202erats left.", "sub/b.jsonl": '{"text": "Eels."}\nno'}
    cli.encode(files, "--chunk-tokens", "20", exit=3)
    lines = cli("ls").stdout.splitlines()
    assert [line.split()[:4] for line in lines[1:]] == [
        ["1", "2", "2", "a.txt"],
        ["1", "1", "1", "sub/b.jsonl"],
    ]
    assert "line 2" in lines[2]
    assert (
        listed(cli, "*.jsonl") == listed(cli, "sub") == listed(cli, "docs/sub") == ["sub/b.jsonl"]
    )
    assert cli("ls", "-q", "a*").stdout == f"{cli.folder / 'docs/a.txt'}\n"

    first, second = cli.json("show", "docs/a.txt")["chunks"]
    assert (first["text"], second["line"]) == (FERRY, 3)
    assert cli.json("show", second["id"])["chunks"] == [second]
    assert r"The \u202erats" in cli("show", "a.txt").stdout
    assert "is a folder" in cli.fails("show", "sub", exit=1)
    assert "has no z.txt" in cli.fails("show", "z.txt", exit=1)
