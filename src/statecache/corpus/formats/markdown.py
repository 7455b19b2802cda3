"""Markdown, whose front matter in YAML or TOML becomes metadata."""

import json
import re
import tomllib
from typing import Any, BinaryIO

import yaml

from statecache.corpus.contents import Contents, Document, Options
from statecache.corpus.decoding import as_text

MAX_FRONT_MATTER_CHARS = 100_000
_FRONT_MATTER = re.compile(
    r"\s*+^(?P<fence>---|\+\+\+)[ \t]*\n(?P<fields>.*?)^(?:(?P=fence)|\.\.\.)[ \t]*\n",
    re.DOTALL | re.MULTILINE,
)


def read(stream: BinaryIO, options: Options) -> Contents:
    text = as_text(stream.read(), options.encoding).read()
    front = _FRONT_MATTER.match(text, 0, MAX_FRONT_MATTER_CHARS)
    metadata = front and _metadata(front["fence"], front["fields"])
    if front and metadata and (body := text[front.end() :]).strip():
        # Its lines are left blank, so that the rest keep their numbers.
        yield Document("\n" * front[0].count("\n") + body, metadata=metadata)
    else:
        yield Document(text)


def _metadata(fence: str, source: str) -> str | None:
    """None if it holds no fields: it may be prose between two rules, and so stays in the text."""
    try:
        fields = tomllib.loads(source) if fence == "+++" else _load_yaml(source)
        metadata = json.dumps(fields, default=str, allow_nan=False, ensure_ascii=False)
        metadata.encode()  # YAML can spell a lone surrogate
    except Exception:  # besides its own errors, PyYAML lets through those of int(), date() and more
        return None
    return metadata if isinstance(fields, dict) else None


def _load_yaml(source: str) -> Any:
    # Aliases of aliases make gigabytes of a few lines.
    if "*" in source and any(isinstance(token, yaml.AliasToken) for token in yaml.scan(source)):
        return None
    return yaml.safe_load(source)
