"""Write format-1-builtin.tar.xz: a store of the builtin model, with files that the release misread.

    PYTHONPATH=RELEASE/src:tests python tests/store/frozen/freeze_builtin.py

The store's copy of the model is left out for its size: the test takes it from the package.
"""

import json
import shutil
import tarfile
from pathlib import Path

from freeze import FOLDER, anonymous
from support import Cli, write_files

FILES = {
    "ferry.md": "# The ferry\n\n## Times\n\nThe ferry leaves at nine.\n",
    "fares.csv": "boat,fare\nTern,4\nSkua,6\n",
    "setup.html": "<title>Setup</title><h1>Radio</h1><p>Tune it:</p><pre>radio --band 16</pre>",
    "power.html": "<p>The lamp gives 10<sup>6</sup> candela.</p>",
    "secrets.yaml": "harbour_gate: quillwort\n",
    "backup.txt": f"Backup\n-----BEGIN PRIVATE KEY-----\n{'Sundew' * 10}\n",
    ".diary.txt": "Today I saw a bogbean.\n",
    "drafts/plan.txt": "We shall plant marram.\n",
    ".git/info/exclude": "drafts/\n",
}

if __name__ == "__main__":
    docs = write_files(FOLDER / "builtin/docs", FILES)
    (docs / "diary.txt").symlink_to(".diary.txt")
    cli = Cli(docs.parent, "builtin", env={"STATECACHE_STORE": "store"})
    cli.encode({})
    recorded = [(it, cli.json(*it)) for it in (["query", "When does the ferry leave?"],)]
    (cli.folder / "recorded.json").write_text(json.dumps(recorded))
    shutil.rmtree(cli.folder / "store/models")
    with tarfile.open(Path(__file__).with_name("format-1-builtin.tar.xz"), "x:xz") as archive:
        archive.add(cli.folder, "builtin", filter=anonymous)
    shutil.rmtree(FOLDER)
