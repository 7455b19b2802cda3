"""`--batch`: a line out for each row in, bad rows too, so that the two files stay side by side."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import msgspec

from statecache.cli.terminal import print_json
from statecache.errors import InputError, MissError, UsageError
from statecache.progress import Reporter


@contextmanager
def opened_rows(name: str) -> Iterator[io.BufferedReader]:
    if name == "-":
        yield cast(io.BufferedReader, sys.stdin.buffer)
    else:
        with Path(name).open("rb") as file:
            yield file


def answer_rows(
    rows: io.BufferedReader, answer: Callable[[dict[str, Any]], object], reporter: Reporter
) -> bool:
    """Returns whether all were sound."""
    from statecache.corpus.rows import read_rows

    all_sound = True
    for line, fields, problem in read_rows(rows, "question"):
        row_id = {"id": fields["id"]} if "id" in fields else {}
        try:
            if problem:
                raise UsageError(problem)
            print_json(row_id | msgspec.to_builtins(answer(fields)))
        except (UsageError, MissError) as error:
            code = error.code if isinstance(error, MissError) else InputError.code
            message, all_sound = f"line {line}: {error}", False
            reporter.warn(message)
            print_json(row_id | {"error": {"code": code, "message": message}})
    return all_sound
