"""Plain text, source code, logs, Markdown, and files with no suffix."""

import json
import re
import tomllib
from contextlib import suppress
from io import BufferedReader
from typing import Any, BinaryIO

from statecache.corpus.contents import MAX_TEXT_BYTES, Contents, Document, Options, require_within
from statecache.corpus.decoding import COLOUR_CODE, NotText, as_text

# Some programs leave "From " unquoted in a message's text, so a time stamp must be there too.
_STAMP = rb"\w{3},? +(?:\w{3} +\d\d?|\d\d? \w{3} \d{4}) +\d\d?:\d\d"
MBOX_SEPARATOR = re.compile(rb"(?:\xef\xbb\xbf)?From (?:\S*+ .{0,60}%s.{0,40}|-? ?\r?)\n" % _STAMP)
_MAILBOX = re.compile(MBOX_SEPARATOR.pattern + rb"[\w-]+:")

MAX_FRONT_MATTER_CHARS = 100_000
_FRONT_MATTER = re.compile(
    r"\s*+^(?P<fence>---|\+\+\+)[ \t]*\n(?P<fields>.*?)^(?:(?P=fence)|\.\.\.)[ \t]*\n",
    re.DOTALL | re.MULTILINE,
)


def read_text(stream: BinaryIO, options: Options) -> Contents:
    yield Document(as_text(stream.read(), options.encoding).read())


def read_log(stream: BinaryIO, options: Options) -> Contents:
    """Without the codes that colour it on a terminal: they would stick to its words."""
    yield Document(re.sub(COLOUR_CODE, "", as_text(stream.read(), options.encoding).read()))


def read_suffixless(stream: BufferedReader, options: Options) -> Contents:
    """Such a file is as likely a program as a README, so being binary is no fault."""
    if _MAILBOX.match(stream.peek(1000)):  # Thunderbird and mutt give theirs no suffix
        from statecache.corpus.formats.mail import read_mailbox

        yield from read_mailbox(stream, options)
        return
    require_within(stream.seek(0, 2), MAX_TEXT_BYTES, "it is")
    stream.seek(0)
    with suppress(NotText):
        yield from read_text(stream, options)


def read_markdown(stream: BinaryIO, options: Options) -> Contents:
    """Its front matter, in YAML or TOML, becomes metadata."""
    text = as_text(stream.read(), options.encoding).read()
    front = _FRONT_MATTER.match(text, 0, MAX_FRONT_MATTER_CHARS)
    metadata = front and _front_matter(front["fence"], front["fields"])
    if front and metadata and (body := text[front.end() :]).strip():
        # Its lines are left blank, so that the rest keep their numbers.
        yield Document("\n" * front[0].count("\n") + body, metadata=metadata)
    else:
        yield Document(text)


def _front_matter(fence: str, source: str) -> str | None:
    """None if it holds no fields: it may be prose between two rules, and so stays in the text."""
    try:
        fields = tomllib.loads(source) if fence == "+++" else _load_yaml(source)
        metadata = json.dumps(fields, default=str, allow_nan=False, ensure_ascii=False)
        metadata.encode()  # YAML can spell a lone surrogate
    except Exception:  # besides its own errors, PyYAML lets through those of int(), date() and more
        return None
    return metadata if isinstance(fields, dict) else None


def _load_yaml(source: str) -> Any:
    import yaml

    # Aliases of aliases make gigabytes of a few lines.
    if "*" in source and any(isinstance(token, yaml.AliasToken) for token in yaml.scan(source)):
        return None
    return yaml.safe_load(source)
