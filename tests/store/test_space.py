"""Dead bytes, and the limit on the states."""

import os

from support import json_lines, substance, write_files


def rows(numbers):
    return {"r.jsonl": json_lines(*({"text": f"The ferry number {n}."} for n in numbers))}


def sizes(cli):
    return cli.json("status")["bytes"]


def test_dead_bytes_are_reported_and_never_reach_a_third(cli):
    shares = []
    for night in range(12):
        cli.encode(rows(range(night, night + 9)))
        now = sizes(cli)
        shares.append(now["dead"] / (now["dead"] + now["states"]))
    assert 0.25 < max(shares) < 1 / 3
    assert shares[1:].count(0) >= 2


def test_gc_frees_all_that_is_dead_and_needs_no_model(cli):
    filler = {f"{n}.txt": f"The word{n} " * 60 for n in range(150)}
    cli.encode(rows(range(9)) | filler)
    for name in [*filler][:30]:
        (cli.folder / "docs" / name).unlink()
    cli.encode(rows(range(1, 10)))
    before, held = sizes(cli), substance(cli.store)
    cli.env = {"STATECACHE_MODEL": "nowhere"}
    freed = cli.json("gc")["freed_bytes"]
    cli.env = {}
    after = sizes(cli)
    assert freed == before["total"] - after["total"] > before["dead"] > after["dead"] == 0
    assert after["index"] < before["index"]
    assert len(list((cli.store / "shards").iterdir())) == 1
    assert substance(cli.store) == held
    assert cli.json("gc")["freed_bytes"] == 0


def cached(cli):
    return [file["path"] for file in cli.json("ls")["files"] if file["states"]]


def test_the_newest_documents_get_the_states_that_the_limit_allows(cli):
    write_files(cli.folder / "docs", {f"{n}.txt": f"The ferry {n}." for n in range(4)})
    for age, name in enumerate(["2.txt", "0.txt", "3.txt", "1.txt"], 1):
        os.utime(cli.folder / "docs" / name, (0, 10**9 - age))
    result = cli.encode({}, "--max-state-size", "0")
    assert result["chunks"] == {"total": 4, "encoded": 0, "reused": 0, "pending": 0, "capped": 4}
    answered = cli("query", "ferry 3?", "-q")
    assert not answered.stderr
    assert "raise --max-state-size" in cli.fails("query", "ferry?", "--on-miss", "fail", exit=1)
    assert cli.json("query", "ferry?", "--on-miss", "skip")["sources"] == []

    cli("encode", "--max-state-size", "1G")
    assert cli("query", "ferry 3?", "-q").stdout == answered.stdout
    limit = sizes(cli)["states"] // 2
    cli("encode", "--max-state-size", str(limit + 1))
    assert cached(cli) == ["0.txt", "2.txt"]
    assert cli.encode({"new.txt": "The latest."})["chunks"]["encoded"] == 1  # it is remembered
    assert cached(cli) == ["2.txt", "new.txt"]
    status = cli.json("status")
    assert (status["pending"], status["capped"], status["max_state_bytes"]) == (0, 3, limit + 1)
    assert status["bytes"]["states"] + status["bytes"]["dead"] <= limit
    assert cli("encode", "-q").stderr == ""
