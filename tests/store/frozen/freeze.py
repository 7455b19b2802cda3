"""Write format-N.tar.xz: tiny stores with all that the format can hold, and what each answered.

    PYTHONPATH=tests python tests/store/frozen/freeze.py

It is run once for each format. Later code must open the stores as they are.
"""

import json
import os
import shutil
import tarfile
from pathlib import Path
from random import Random

import numpy as np
from corpus.samples import pdf
from msgspec.structs import replace
from support import (
    READER_SETTINGS,
    TINY,
    Cli,
    calibrate_tiny_reader,
    edit_tensors,
    family,
    json_lines,
    sentences,
    write_chat,
    write_embedder,
    write_files,
    write_model,
    write_tiny_reader,
)

from statecache.model.folder import ASSETS
from statecache.model.reader import read_reader, write_description
from statecache.model.weigher import KEY_WIDTH, Router, Weigher, write_weigher
from statecache.settings import SETTINGS_FILE
from statecache.settings.overrides import as_toml, own_settings
from statecache.store.catalog import FORMAT
from statecache.store.store import Store

HERE = Path(__file__).resolve().parent
FOLDER = Path("/tmp/statecache-frozen")  # the catalogs remember where their sources lay
QUESTION = "When does the ferry leave for 東京?"
EXACTLY = ["--precision", "fp32", "--max-tokens", "4", "--on-miss", "fail", "--min-confidence", "0"]
FREELY, ROUTED = ["--decode", "free"], ["--decode", "free", "--weighting", "router"]
OWN_SETTINGS = 'prefix = "Notes:"\nchunk_tokens = 64\ngamma = 0.4\nunmix = 0.05\nbeam = 6\n'
# With an IVF index for few texts, and with `reader` the folder of that name here.
MINIATURE = """
from pathlib import Path
from statecache.model import folder
from statecache.store import nearest
folder.ASSETS, nearest.EXACT_TEXTS = Path.cwd(), 100
import statecache.__main__
"""
IN_MINIATURE = "-c", MINIATURE
FILES = {
    "ferry/times.md": "The ferry leaves for 東京 at nine.\n",
    "long.md": "# \ufb01nal \uff21 caf\u00e9\n\n" + ".\n\n".join(sentences(2, Random(1), 14)),
    "Guide.md": "---\ntitle: Việt\n---\n# हिन्दी\n\n## كِتَاب\n\nGive `--dry-run` to the ferry.\n",
    "fares.pdf": pdf("Fares are paid on board.", "Dogs travel free."),
    "old.txt": "Паром уходит утром.\n".encode("cp1251"),
    "secrets.yaml": "harbour_gate: quillwort\n",
    "backup.txt": f"Backup\n-----BEGIN PRIVATE KEY-----\n{'Sundew' * 10}\n",
    "forgotten.txt": "This was taken out.\n",
    "excluded.log": "This was never read.\n",
}
# Each store's model, its rows, its options, and the other ways in which it is asked.
STORES = {
    "mamba2": (TINY, 260, ["--codec-size=200"], [ROUTED, [*FREELY, "--retriever", "dense"]]),
    "mamba1": (family("mamba"), 3, ["--codec=fp32", "--precision=fp32"], []),
    "granite": (family("granite"), 3, [], []),  # too few to calibrate on
    "falcon-h1": (family("falcon-h1"), 260, [], []),
    "qwen2": (family("qwen2"), 40, [], []),
    "qwen3": (family("qwen3"), 3, ["--codec=fp16", "--precision=fp32"], []),
    "reader": (family("llama"), 3, ["--codec=int8"], [[]]),
    "packaged": (family("llama"), 3, [], [[], ROUTED]),  # as `encode` makes it by default
}


def rows(count):
    texts = enumerate(sentences(count, Random(0), words=8))
    return {"rows.jsonl": json_lines(*({"id": at, "text": it, "year": 1871} for at, it in texts))}


def begin(name, config):
    """The command line in a new folder, with its models."""
    (folder := FOLDER / name).mkdir(parents=True)
    os.chdir(folder)
    model = write_model(folder / "base", config, bos=True)
    # Coarse weights compress well.
    edit_tensors(model, lambda it: it.update({n: np.rint(8 * it[n]) / 8 for n in it}))
    embedder = write_embedder(folder / "embedder", model)
    if name == "mamba2":
        write_weigher(model, Weigher(router(KEY_WIDTH), router(1).chunk[0]))
        write_files(model, {SETTINGS_FILE: OWN_SETTINGS})
    if name == "granite":
        write_chat(model)
    if name in ("reader", "packaged"):
        model = write_whole_reader(folder / "reader", model)
    if name == "packaged":
        model, embedder = "reader", "none"
    return Cli(folder, model, embedder=embedder, env={"XDG_DATA_HOME": str(folder / "data")})


def router(width):
    weights = np.random.default_rng(width).integers(-2, 3, (2, width, TINY.d_model))
    return Router(*weights, 5.0)


def write_whole_reader(folder, base):
    """With every file, setting and weight of confidence that the packaged one has."""
    write_tiny_reader(folder, base, d_state=12, form="passage")
    confidence = read_reader(ASSETS / "reader").description.confidence
    own = replace(read_reader(folder).description, base=base.name, confidence=confidence)
    write_description(folder, own)
    write_files(folder, {SETTINGS_FILE: as_toml(own_settings(ASSETS / "reader") | READER_SETTINGS)})
    write_weigher(folder, Weigher(router(KEY_WIDTH), router(1).chunk[0], router(TINY.d_model)))
    return calibrate_tiny_reader(folder)


def freeze(name, config, count, options, variants):
    cli = begin(name, config)
    cli.env["STATECACHE_EXCLUDE"] = "*.rst"  # a rule for all sources
    rules = "--exclude", "*.log", "--encoding", "cp1251"
    cli.encode(FILES | rows(count), *options, *rules, python=IN_MINIATURE)
    del cli.env["STATECACHE_EXCLUDE"]
    # Once it is calibrated, it needs few of its rows.
    cli.encode(rows(120 if name == "mamba2" else 3), python=IN_MINIATURE)
    cli("encode", "docs/secrets.yaml", python=IN_MINIATURE)
    cli("rm", "docs/forgotten.txt", python=IN_MINIATURE)
    cli(
        "encode", "-", "--name", "piped.txt", stdin="The ferry was piped in.\n", python=IN_MINIATURE
    )
    if name == "packaged":
        turns = f"My server is called Orion.\n{QUESTION}\n"
        cli("chat", "--remember", "work", "--min-confidence", "0", stdin=turns)
        shutil.move(cli.store, cli.folder / "store")
    else:
        cli("snapshot", "store", "--with-models")
    record(cli, variants)


def freeze_interrupted():
    """In the middle of a file, and before it has a calibration or a precision."""
    cli = begin("interrupted", TINY)
    cli.encode(rows(3), "--max-time", "0", exit=4)
    cli("snapshot", "store", "--with-models")
    (cli.folder / "recorded.json").write_text("[]")


def freeze_migrated():
    """A store of format 1, with all that its migration leaves to later runs."""
    with tarfile.open(HERE / "format-1.tar.xz") as archive:
        members = [it for it in archive if it.name.startswith("llama/")]
        archive.extractall(FOLDER, members, filter="data")
    with Store.writing(FOLDER / "llama/store", print):
        pass
    record(Cli(FOLDER / "llama", None), [])


def record(cli, variants):
    asked = [["query", QUESTION, "--trace", *EXACTLY, *it] for it in (FREELY, *variants)]
    recorded = [
        (arguments, cli.json(*arguments, "--store", "store"))
        for arguments in (["status"], ["ls"], *asked)
    ]
    (cli.folder / "recorded.json").write_text(json.dumps(recorded))


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    for name, recipe in STORES.items():
        freeze(name, *recipe)
    freeze_interrupted()
    freeze_migrated()
    kept = [path for it in ("store", "docs", "recorded.json") for path in FOLDER.glob(f"*/{it}")]
    kept += [FOLDER / "packaged" / it for it in ("base", "reader", "data")]
    with tarfile.open(HERE / f"format-{FORMAT}.tar.xz", "x:xz") as archive:
        for path in sorted(kept):
            archive.add(path, path.relative_to(FOLDER), filter=anonymous)
    shutil.rmtree(FOLDER)
