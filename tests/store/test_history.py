"""Whatever has happened to a folder and its store, the store equals a fresh one."""

import shutil
from random import Random

import pytest
from support import substance

SENTENCES = [f"The boat number {number} came in." for number in range(25)]
PATHS = [folder + name for folder in ("", "x/", "x/y/") for name in ("a.txt", "b.md", "c.jsonl")]
ROOM = ("--chunk-tokens", "40")


class History:
    def __init__(self, cli, with_fault, seed):
        self.cli, self.with_fault, self.rng = cli, with_fault, Random(seed)
        self.docs = cli.folder / "docs"

    def add(self, path):
        sentences = self.rng.choices(SENTENCES, k=self.rng.randint(1, 6))
        path.write_text("\n\n".join(self.spelt(path, each) for each in sentences))

    def edit(self, path):
        if path.exists():
            parts = path.read_text().split("\n\n")
            parts[self.rng.randrange(len(parts))] = self.spelt(path, self.rng.choice(SENTENCES))
            path.write_text("\n\n".join(parts))

    def rename(self, path):
        if path.exists():
            path.replace(self.any_path().with_suffix(path.suffix))

    def copy(self, path):
        if path.exists():
            self.any_path().with_suffix(path.suffix).write_text(path.read_text())

    def remove(self, path):
        path.unlink(missing_ok=True)

    def remove_folder(self, _):
        shutil.rmtree(self.docs / self.rng.choice(["x", "x/y"]), ignore_errors=True)

    def gc(self, _):
        self.cli("gc")

    def run_out_of_time(self, _):
        assert self.cli("encode", "--max-time", "0", exit=None).returncode in (0, 4)

    def crash(self, _):
        command, kind = (
            self.rng.choice(["encode", "encode", "gc"]),
            self.rng.choice(["kill", "full"]),
        )
        self.with_fault([command], kind, self.rng.randint(1, 40))
        self.cli("check", "--deep")

    def step(self):
        changes = [self.add, self.edit, self.rename, self.copy] * 2 + [
            self.remove,
            self.remove_folder,
        ]
        self.rng.choice([*changes, self.gc, self.run_out_of_time, self.crash, self.crash])(
            self.any_path()
        )

    def any_path(self):
        path = self.docs / self.rng.choice(PATHS)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def spelt(self, path, sentence):
        return f'{{"text": "{sentence}"}}' if path.suffix == ".jsonl" else sentence


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 21))]
)
def test_any_history_equals_a_fresh_build(full, with_fault, seed):
    history = History(full, with_fault, seed)
    full.encode({"keep.txt": "The ferry leaves."}, *ROOM)
    for round in range(6):
        for _ in range(10):
            history.step()
        full("encode")
        full.encode({}, *ROOM, "--store", fresh := full.folder / f"fresh-{round}")
        assert substance(full.store) == substance(fresh)
    answers = [full.json("query", "boat 7?", "--trace", "--store", s) for s in (full.store, fresh)]
    assert answers[0] | {"timing_ms": 0} == answers[1] | {"timing_ms": 0}
