"""What never gets into a store, who can read what does, and what `rm` leaves."""

import base64
import json
import os
import socket
import sqlite3
import subprocess
from contextlib import closing
from random import Random

import pytest
from corpus.samples import letter, saved, workbook
from support import contents, json_lines, sentences, write_files

FERRY = "The ferry leaves at dawn."
BODY = base64.encodebytes(Random(0).randbytes(200)).decode()
KEY = f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}-----END RSA PRIVATE KEY-----\n"
SECRETS = {
    "id_rsa": KEY,
    "server.pem": KEY,
    "aws/credentials": "[default]\nuser = puffin\n",
    "service-account.json": '{"client_email": "a@b.example"}',
    "secrets.prod.yaml": "gate: puffin\n",
    "Chrome Passwords.csv": "url,password\na.example,puffin\n",
    "passwords.txt": "bank: puffin\n",
    "notes.md": f"# The server\n\nIts key:\n\n```\n{KEY}```\n",
    "locked.txt": "x\n" + KEY.replace("-\n", "-\r\nProc-Type: 4,ENCRYPTED\r\n\r\n", 1),
    "project-4f2a.json": json.dumps({"type": "service_account", "private_key": KEY}),
    "deploy.py": "KEY = (\n" + "".join(f'    "{line}\\n"\n' for line in KEY.splitlines()) + ")\n",
    "cluster.yaml": f"client-key-data: {base64.b64encode(KEY.encode()).decode()}\n",
    "old.patch": "".join(f"-{line}\n" for line in KEY.splitlines()),
    "run.log": "".join(f"09:00 INFO {line}\n" for line in KEY.splitlines()),
    "main.go": "".join(f"// {line}\n" for line in KEY.splitlines()),
    "table.csv": KEY,
    "Passwords.xlsx": saved(workbook(Logins=[["Site", "Word"], ["bank", "puffin"]])),
    "token.txt": f"ghp_{'aB3' * 12}\n",
    "users.csv": f"Access key ID,Secret access key\nAKIA,{BODY[:40]}\n",
    "utf16.txt": KEY.encode("utf-16"),
}
PAGES = {
    "credentials.md": "A key begins with `-----BEGIN RSA PRIVATE KEY-----`. Keep it safe.",
    "passwords.txt": "Change each of your passwords once a year.",
    "keys.rst": f"Like:\n\n  -----BEGIN PRIVATE KEY-----\n  {BODY[:64]}\n  ...\n",
    "tls.md": f"Paste it:\n\n{KEY}".replace(BODY, "X" * 64 + "\n"),
    "ssh.md": f"Paste it:\n\n{KEY}".replace(BODY, "YourPrivateKeyGoesRightHere\n"),
    "vpn.md": f"Like:\n\n{KEY}".replace(BODY, f"{BODY[:64]}\n[snip]\n"),
    "reset-password.sh": "passwd",
    "id_rsa.md": "How to make a key.",
    "secrets.py": "import os",
}


def listed(cli):
    return [file["path"] for file in cli.json("ls")["files"]]


def reasons(cli):
    paths = cli.json("encode", "--dry-run")["left_out"]["paths"]
    return {entry["path"]: entry["reason"] for entry in paths}


def test_secrets_are_left_out_and_counted_until_they_are_named(cli):
    pages = {f"help/{name}": text for name, text in PAGES.items()}
    rows = {"rows.jsonl": json_lines({"text": FERRY}, {"text": "Mine.", "key": KEY})}
    first = cli.encode(SECRETS | pages | rows)
    assert listed(cli) == sorted(pages | rows)
    assert first["documents"]["added"] == len(pages) + 1
    for result in (first, cli.json("encode")):
        assert result["left_out"]["reasons"] == {"secret": len(SECRETS) + 1}
        assert result["documents"]["ignored"] == len(SECRETS) + 1
    assert reasons(cli) == dict.fromkeys(SECRETS | rows, "secret")
    assert "docs/id_rsa: it seems to hold a private key" in cli("encode", "--dry-run").stdout

    named = {"id_rsa", "server.pem", "notes.md"}
    cli("encode", *(f"docs/{name}" for name in named))
    cli.encode({"notes.md": f"New.\n{KEY}"})
    assert set(listed(cli)) & set(SECRETS) == named
    cli("rm", "docs")
    cli.encode({})
    assert not set(listed(cli)) & set(SECRETS)


def test_an_attachment_is_judged_by_its_own_name_and_text(cli):
    inner, outer = letter("Access", FERRY), letter("Fwd", "See below.")
    attached = {"a.txt": KEY, "credentials.csv": "a,b\nc,puffin", ".netrc": "password puffin"}
    attached |= {"app.yaml": f"puffin: ghp_{'aB3' * 12}", "tides.txt": "Ebb at nine."}
    for name, text in attached.items():
        inner.add_attachment(text, filename=name)
    outer.add_attachment(inner)
    result = cli.encode({"a.eml": bytes(outer)})
    assert (result["documents"]["added"], result["left_out"]["reasons"]) == (3, {"secret": 1})
    held = b"".join(contents(cli.store).values())
    assert [it in held for it in (b"puffin", BODY[:40].encode(), b"Ebb at")] == [False, False, True]


def test_the_folders_of_a_maildir_are_not_hidden(cli):
    name, files = "cur/1772438400.M1P2.host:2,S", {"mail/dovecot.index.log": b"\0\1" * 99}
    for folder in ("mail", "mail/.Sent", "mail/.Trash", ".private"):
        (cli.folder / "docs" / folder / "new").mkdir(parents=True)
        files[f"{folder}/{name}"] = bytes(letter(folder, FERRY))
    cli.encode(files)
    assert listed(cli) == [f"mail/.Sent/{name}", f"mail/{name}"]


def test_a_link_is_followed_only_to_what_is_read_anyway(cli):
    files = {"a.txt": FERRY, ".diary": "x", "old.log": "x", "id_rsa": "x", ".gitignore": "*.log"}
    docs = write_files(cli.folder / "docs", files | {"sub/b.txt": FERRY})
    write_files(cli.folder, {"outside.txt": "The puffins."})
    barred = {"out.txt": "../outside.txt", "on.txt": "out.txt", "loop.txt": "loop.txt"}
    barred |= {"d.txt": ".diary", "log.txt": "old.log", "key.txt": "id_rsa", "folder": "sub"}
    for name, target in (barred | {"sub/same.txt": "../a.txt"}).items():
        (docs / name).symlink_to(target)
    cli.encode({})
    assert listed(cli) == ["a.txt", "sub/b.txt", "sub/same.txt"]
    others = {".diary": "hidden", "old.log": "gitignore", "id_rsa": "secret"}
    assert reasons(cli) == dict.fromkeys(barred, "link") | others
    cli("encode", "docs/out.txt")
    cli("encode")
    assert cli.paths("puffins") == ["out.txt"]


def test_ignore_rules_mean_what_they_do_to_git(cli, tmp_path):
    rule_sets = [
        {".gitignore": "*\n!*/\n!*.md"},
        {".gitignore": "x/**\n!x/keep.md"},
        {".gitignore": "x/\n!x/keep.md"},
        {".gitignore": "/*\n!/x\n/x/*\n!/x/y"},
        {".gitignore": "**/y/**/\n[[:upper:]]*\n[a"},
        {".gitignore": "*.md", "x/.gitignore": "!keep.md \n/y/"},
        {".git/info/exclude": "*.txt", ".gitignore": "!b.txt"},
        {".git/config": "[core]\nignorecase = true\nexcludesFile = .mine", ".mine": "readme.*"},
    ]
    names = ["a.txt", "README.md", "x/keep.md", "x/b.txt", "x/y/c.md", "x/y/z/d.txt"]
    home = write_files(tmp_path / "home", {"git/ignore": "d.txt"})
    kept = []
    for number, rules in enumerate(rule_sets):
        repository = write_files(cli.folder / f"docs/{number}", dict.fromkeys(names, FERRY))
        subprocess.run(["git", "init", "--quiet"], cwd=repository, check=True)
        write_files(repository, rules)
        git = ["git", "ls-files", "--others", "--exclude-standard"]
        env = os.environ | {"XDG_CONFIG_HOME": str(home)}
        found = subprocess.check_output(git, cwd=repository, env=env, text=True).split()
        kept += [f"{number}/{path}" for path in found if "/." not in f"/{path}"]
    cli.env = {"XDG_CONFIG_HOME": str(home)}
    cli.encode({".gitignore": "a.txt"})  # which holds for no repository below
    assert listed(cli) == sorted(kept)
    cli("encode", "docs/1/x", "--store", "inner", "--model", cli.model, "--embedder", "none")
    assert [file["path"] for file in cli.json("ls", "--store", "inner")["files"]] == ["keep.md"]


def test_a_new_store_is_its_owners_alone_until_it_is_shared(cli):
    (cli.folder / "copy").mkdir()
    cli.encode({"a.txt": FERRY})
    cli("snapshot", "copy")
    assert [it.stat().st_mode & 0o77 for it in (cli.store, cli.folder / "copy")] == [0, 0]
    cli.store.chmod(0o750)
    cli.encode({"b.txt": "The puffins."})
    assert cli.store.stat().st_mode & 0o77 == 0o50


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_store_takes_no_text_unless_it_is_named(cli):
    cli.encode({"a.txt": FERRY})
    theirs = cli.store
    os.chown(theirs, 12345, 12345)
    assert "another user" in cli.fails("encode", "docs", exit=1)
    cli("encode", "--store", theirs)
    before, cli.folder = contents(theirs), cli.folder / "mine"
    cli.encode({"b.txt": "The puffins."})
    assert (listed(cli), contents(theirs)) == (["b.txt"], before)


def test_a_settings_file_that_was_found_sends_nothing_and_loads_nothing_from_elsewhere(cli):
    cli.encode({"a.txt": FERRY})
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = f"127.0.0.1:{server.getsockname()[1]}"
        (cli.folder / "linked").symlink_to(cli.model)
        elsewhere = {"server": address, "ray": address, "model": "linked", "reranker": cli.model}
        toml = "".join(f'{name} = "{value}"\n' for name, value in elsewhere.items())
        write_files(cli.folder, {"statecache.toml": toml})
        result = cli("search", "ferry")
        assert "a.txt" in result.stdout
        assert [line.split()[1] for line in result.stderr.splitlines()] == [*elsewhere]
        assert cli.encode({"b.txt": "The puffins."})["chunks"]["encoded"] == 1
        with pytest.raises(BlockingIOError):
            server.accept()
    write_files(cli.folder, {"statecache.toml": 'server = "ftp://127.0.0.1"'})
    assert "--server" in cli.fails("search", "ferry", "--config", "statecache.toml", exit=2)


def test_rm_leaves_no_word_state_or_vector_behind(cli, tiny_llama, tiny_embedder):
    cli.model, cli.embedder = tiny_llama, tiny_embedder
    rows = [{"text": text} for text in sentences(150, Random(0))]
    private = [
        {"text": f"Zqxw{n} vbnmk. {row['text']}", "by": "jklpq"} for n, row in enumerate(rows)
    ]
    cli.encode({"a.jsonl": json_lines(*rows), "b.jsonl": json_lines(*private[:20])})
    cli("snapshot", "copy")
    with closing(sqlite3.connect(cli.store / "catalog.sqlite")) as catalog:
        sql = "SELECT state_key, windows FROM texts, vectors WHERE id = text_id AND text LIKE 'Zq%'"
        traces = [it for key, vector in catalog.execute(sql) for it in (key.encode(), vector[:32])]
    traces += [b"Zqxw", b"zqxw", b"vbnmk", b"jklpq"]

    def found(store):
        held = b"".join(contents(store).values())
        return [trace for trace in traces if trace in held]

    assert found(cli.store) == traces
    cli("rm", "b.jsonl")
    cli("snapshot", "copy")
    assert found(cli.store) == found(cli.folder / "copy") == []
    cli("check", "--deep")
    assert cli.json("encode")["tokens"] == 0
