"""Each kind of file, damaged or removed: `check` finds it, and no answer comes from a bad state."""

import json
import sqlite3
from contextlib import closing

import pytest
from support import contents, flip_a_bit, substance, write_files

FILES = {"a.txt": "The ferry leaves at dawn.", "b.txt": "The puffins eat sand eels."}
HARMS = {
    "flipped": flip_a_bit,
    "header": lambda path: flip_a_bit(path, 9),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "deleted": lambda path: path.unlink(),
}


def outcome(cli, *options):
    answer = cli.json("query", "the ferry?", "--trace", *options)
    return answer["answer"], answer["trace"]


def shard(store, *, of_prefix=False):
    shards = (store / "shards").iterdir()
    return next(path for path in shards if (b"prefix/" in path.read_bytes()) == of_prefix)


def run_sql(store, script):
    with closing(sqlite3.connect(store / "catalog.sqlite")) as catalog:
        catalog.executescript(script)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(
    "pick",
    [shard, lambda store: shard(store, of_prefix=True), lambda store: next(store.glob("*.faiss"))],
    ids=["states", "prefix", "index"],
)
def test_a_derived_file_is_found_out_done_without_and_made_again(full, pick, harm):
    full.encode(FILES)
    intact, expected = substance(full.store), outcome(full)
    HARMS[harm](path := pick(full.store))
    before = contents(full.store)

    [damage] = full.json("check", "--deep", exit=5)["damage"]
    assert full.store / damage["path"] == path
    full("check", exit=5 if harm in ("truncated", "deleted") else 0)
    assert outcome(full) == expected
    assert contents(full.store) == before

    (full.folder / "docs").rename(full.folder / "away")
    assert full.json("repair")["mended"] == [damage]
    assert substance(full.store) == intact
    assert full.json("check", "--deep")["ok"]


def test_only_the_damaged_state_of_a_shard_is_a_miss_and_is_encoded_again(cli):
    cli.encode(FILES)
    flip_a_bit(path := shard(cli.store))
    result = cli("query", "the?", "--json")
    assert str(path) in result.stderr
    assert sorted(source["cached"] for source in json.loads(result.stdout)["sources"]) == [
        False,
        True,
    ]
    [source] = cli.json("query", "the?", "--on-miss", "skip")["sources"]
    assert (source["cached"], source["weight"]) == (True, 1)
    assert "repair" in cli.fails("query", "the?", "--on-miss", "fail", exit=5)
    assert cli.json("repair")["encoded"] == 1
    assert cli.json("repair") == {"mended": [], "encoded": 0, "finished": True}


def test_gc_never_gives_a_damaged_state_a_new_checksum(cli):
    cli.encode(FILES)
    expected = outcome(cli)
    flip_a_bit(shard(cli.store))
    cli.encode({"c.txt": "Rats."})
    assert "1 damaged state" in cli("gc").stderr
    assert cli.json("encode")["chunks"]["encoded"] == 1
    cli("rm", "c.txt")
    assert outcome(cli) == expected


def test_a_state_that_encode_finds_damaged_while_it_compacts_is_made_in_that_run(cli):
    cli.encode(FILES | {"c.txt": "The rat.", "d.txt": "The cat."})
    for at in range(0, -shard(cli.store).stat().st_size // 2, -997):  # so that every state is hit
        flip_a_bit(shard(cli.store), at - 1)
    for name in ("c", "d"):
        (cli.folder / f"docs/{name}.txt").unlink()
    chunks = cli.json("encode")["chunks"]
    assert (chunks["encoded"], chunks["pending"]) == (2, 0)


@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_damage_to_what_was_piped_in_is_found_and_never_read(cli, harm):
    cli.encode(FILES)
    cli("encode", "-", "--name", "log.txt", stdin="The rats left")
    HARMS[harm](*cli.store.glob("piped/*/log.txt"))
    cli("check", "--deep", exit=5)
    cli("encode", exit=5 if harm == "deleted" else 0)
    assert cli.json("show", "log.txt")["chunks"][0]["text"] == "The rats left"
    assert "pipe it in again" in cli.fails("repair", exit=5)
    cli("encode", "-", "--name", "log.txt", stdin="The rats left")
    cli("check", "--deep")


@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_the_copy_of_the_builtin_model_is_found_out_and_restored(cli, harm):
    write_files(cli.folder / "docs", FILES)
    cli("encode", "docs", "--model", "builtin", "--embedder", "none")
    expected = outcome(cli)
    HARMS[harm](*cli.store.glob("models/*/model.safetensors"))
    assert "model.safetensors" in cli("check", "--deep", exit=5).stdout
    assert "repair" in cli.fails("query", "ferry?", exit=5)
    cli("repair")
    assert outcome(cli) == expected


@pytest.mark.parametrize(
    "script",
    [
        "UPDATE texts SET text = replace(text, 'dawn', 'dusk')",
        "UPDATE texts SET text = CAST(x'ff' AS TEXT) WHERE id = 1",
        "UPDATE vectors SET windows = zeroblob(length(windows))",
        "UPDATE summaries SET residual = zeroblob(length(residual))",
        "UPDATE states SET layout = '[]'",
        "UPDATE words_data SET block = zeroblob(length(block)) WHERE id > 10",
    ],
)
def test_damaged_rows_of_the_catalog_are_found_and_mended(full, script):
    full.encode(FILES)
    intact = substance(full.store)
    run_sql(full.store, script)
    assert full.json("check", "--deep", exit=5)["damage"]
    assert full.json("repair")["mended"]
    full("check", "--deep")
    full("encode")
    assert substance(full.store) == intact


def test_a_damaged_text_is_never_quoted(cli):
    cli.encode({"a.txt": "The ferry leaves at dawn."})
    run_sql(cli.store, "UPDATE texts SET text = replace(text, 'dawn', 'dusk')")
    for command in (["search", "ferry"], ["query", "ferry?"], ["show", "a.txt"]):
        assert "statecache repair" in cli.fails(*command, exit=5)


def zero_the_texts(path):
    with closing(sqlite3.connect(path)) as catalog:
        [(page,)] = catalog.execute("SELECT rootpage FROM sqlite_master WHERE name = 'texts'")
    with path.open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(bytes(4096))


@pytest.mark.parametrize(
    "harm",
    [
        zero_the_texts,
        lambda path: path.write_bytes(b"junk" * 999),
        HARMS["truncated"],
        HARMS["deleted"],
    ],
)
def test_a_catalog_beyond_repair_is_reported_with_the_way_to_rebuild(cli, harm):
    cli.encode(FILES)
    harm(cli.store / "catalog.sqlite")
    before = contents(cli.store)
    for arguments in (["check"], ["query", "ferry?"]):
        cli.fails(*arguments, exit=5)
    assert "move the store aside" in cli.fails("repair", exit=5)
    assert contents(cli.store) == before


def test_the_files_that_hold_no_data_are_simply_made_again(cli):
    cli.encode(FILES)
    intact = substance(cli.store)
    for name in ("lock", ".gitignore"):
        (cli.store / name).unlink()
    write_files(cli.store, {"shards/left.safetensors.1.tmp": "x", "index-0.faiss": "x"})
    cli("check", "--deep")
    cli("encode")
    assert substance(cli.store) == intact
