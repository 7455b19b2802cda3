"""The one place where bytes become text."""

import codecs
import io
import re

import chardet
import webencodings
from chardet.registry import lookup_encoding

from statecache.corpus.contents import Undecodable

COLOUR_CODE = r"\x1b\[[0-9;]*[mK]"

_UNICODE = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be"
# With more to choose from, chardet garbles short Western files.
_LEGACY = """cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp874 cp866 koi8-r
    cp932 euc_jp iso2022_jp gb18030 big5 euc_kr"""
_DECLARED = re.compile(
    rb"""<(?:meta|\?xml)\b[^<>]*?(?:charset|encoding)\s*=\s*["']?([\w-]+)""", re.I
)


class NotText(Undecodable):
    pass


def as_text(data: bytes, encoding: str | None = None) -> io.TextIOWrapper:
    """Whatever its line ends were. Unless `data` is Unicode, `encoding` says what it is."""
    sample = re.sub(COLOUR_CODE.encode(), b"", data)  # or a log in colour would count as binary
    named = encoding and (lookup_encoding(encoding) or "cp1252")
    found = chardet.detect(
        sample,
        max_bytes=len(sample) + 1,
        include_encodings=f"{_UNICODE} {named or _LEGACY}".split(),
        no_match_encoding=None,
        compat_names=False,
    )
    name = found["encoding"]
    if name is None and found["confidence"]:
        raise NotText("it is not text (binary, or full of control codes); convert or move it")
    if not (name and name.startswith(("ascii", "utf-16", "utf-32"))) and (line := _damage(data)):
        if encoding and codecs.lookup(encoding).name.startswith("utf-8"):
            return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "replace")
        raise Undecodable(
            f"it is UTF-8, but line {line} has a stray byte or half a character; fix it, or "
            "read the rest with --encoding utf-8"
        )
    if not (name := name if name in _UNICODE.split() else encoding or name):
        raise NotText("it is not text in a common encoding; name its own with --encoding")
    return io.TextIOWrapper(io.BytesIO(data), name)


def markup_text(data: bytes, encoding: str | None) -> str:
    """Of HTML or XML, which may declare its encoding."""
    declared = _DECLARED.search(data, 0, 4096)
    return as_text(data, encoding or codec_of(declared and declared[1].decode())).read()


def codec_of(label: str | None) -> str | None:
    """As browsers understand a declared charset. None for Unicode, which shows for itself."""
    found = webencodings.lookup(label or "")
    is_known = found and not found.name.startswith(("utf-", "x-user", "replacement"))
    return found.codec_info.name if is_known and "ascii" not in str(label).lower() else None


def _damage(data: bytes) -> int | None:
    """The first bad line of what is otherwise UTF-8. Any other reading garbles all its accents."""
    text = data.decode(errors="surrogateescape")
    stray = len(data) - len(text.encode(errors="ignore"))
    valid = len(text) - len(text.encode("ascii", "ignore")) - stray
    if not 0 < stray <= valid:
        return None
    return len(re.split("[\udc80-\udcff]", text, maxsplit=1)[0].split("\n"))
