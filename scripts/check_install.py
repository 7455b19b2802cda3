"""Check a plain install: it has no torch, and it encodes and answers on the C++ kernels.

    python check_install.py COMMAND [OPTIONS OF encode]

Run it with the Python of that install. COMMAND is its `statecache`.
"""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

NOTES = {
    "ferry.md": "The ferry leaves at nine. The crossing takes 95 minutes in calm weather.",
    "history.txt": "The station was founded by Ingrid Halvorsen in 1962.",
}
QUESTION, ANSWER = "How long does the crossing take?", "95 minutes"


def main(command: str, *options: str) -> None:
    if find_spec("torch"):
        sys.exit("torch is installed")

    with tempfile.TemporaryDirectory() as folder:

        def run(*arguments: str) -> dict:
            return json.loads(subprocess.check_output([command, *arguments, "--json"], cwd=folder))

        Path(folder, "notes").mkdir()
        for name, text in NOTES.items():
            Path(folder, "notes", name).write_text(text)
        run("encode", "notes", *options)
        answer, report = run("query", QUESTION)["answer"], run("doctor")

    if report["backend"] != "native":
        sys.exit(f"the back end is {report['backend']}, not native")
    if ANSWER not in answer:
        sys.exit(f"the answer is {answer!r}, without {ANSWER!r}")
    print(f"answered {answer!r} on the {report['instruction_set']} kernels, without torch")


if __name__ == "__main__":
    main(*sys.argv[1:])
