"""Mail: a document for each message, and those of its attachments."""

import codecs
import email
import email.policy
import mimetypes
import re
from collections.abc import Iterator
from contextlib import suppress
from email.message import EmailMessage
from email.utils import parsedate_to_datetime
from typing import Any, BinaryIO

from statecache.corpus.contents import (
    MAX_TEXT_BYTES,
    Contents,
    Document,
    Options,
    Problem,
    Unreadable,
    parsing_as,
)
from statecache.corpus.decoding import as_text, codec_of
from statecache.corpus.formats.text import MBOX_SEPARATOR
from statecache.corpus.formats.webpage import parse, visible_text
from statecache.corpus.outline import TITLE_SEPARATOR
from statecache.corpus.readers import read_nested
from statecache.files import digest

MAX_HEADER_CHARS = 10_000  # the parser of headers is quadratic
_HEADERS = ("Subject", "From", "To", "Cc", "Date")
_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature")
_ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")

_QUOTED = re.compile(rb">+From ")
_BLOCK_BYTES = 1 << 20


class _Policy(email.policy.EmailPolicy):
    def header_fetch_parse(self, name: str, value: str) -> Any:
        return super().header_fetch_parse(name, value[:MAX_HEADER_CHARS].strip())


def read_message(stream: BinaryIO, options: Options) -> Contents:
    if (data := stream.read()).strip():
        yield from _parsed(data, options)


def _parsed(data: bytes, options: Options) -> Contents:
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)):  # saved again by an editor
        data = as_text(data).read().encode()
    with parsing_as("mail"):
        message: Any = email.message_from_bytes(data.lstrip(), policy=_Policy())
        if not message.keys():
            raise Unreadable("it is not mail: it has no headers; give it another suffix")
        yield from _message(message, options)


def _message(message: EmailMessage, options: Options) -> Contents:
    # Old programs put bare bytes in headers, in the charset of the text.
    declared = _declared(next(_parts(message), message), options)
    headers = {name: value for name in _HEADERS if (value := _header(message, name, declared))}
    fields = {name.lower(): value for name, value in headers.items()}
    if subject := fields.pop("subject", None):
        fields["title"] = subject
    texts, attachments = [], []
    for part in _parts(message):
        if part.get_content_type() in _ENCRYPTED:
            yield Problem("it is encrypted; save a copy that is not")
        elif _is_body(part):
            texts.append(_text(part, options))
        elif part.get_content_type().replace("/x-", "/") not in _SIGNATURES:
            attachments.append((_name(part, options), part))
    if attachments:
        headers["Attachments"] = ", ".join(name for name, _ in attachments)
    head = "\n".join(f"{name}: {value}" for name, value in headers.items())
    text = "\n\n".join(filter(None, [head, *texts]))
    key = digest(_header(message, "Message-ID", options) or text)
    yield Document(text, key).with_metadata(**fields)

    for name, part in attachments:
        for item in read_nested(name, _bytes(part), _declared(part, options)):
            if isinstance(item, Problem):
                yield Problem(f"its attachment {name}: {item.reason}")
                continue
            title = TITLE_SEPARATOR.join(filter(None, (subject, name, item.title)))
            place: dict[str, Any] = {"title": title, "attachment": name}
            place |= {"row": item.row} if item.row else {}
            item = item.with_metadata(**fields | item.fields | place)
            yield item._replace(
                key=digest(key, name, item.key), attached_as=item.attached_as or name
            )


def _parts(part: Any) -> Iterator[EmailMessage]:
    """The leaves; of alternatives, one. A forwarded message counts as a leaf."""
    kind = part.get_content_type()
    if not (kind.startswith("multipart/") and part.is_multipart()) or kind in _ENCRYPTED:
        yield part
    elif kind == "multipart/alternative":
        # HTML is what the recipient saw: the plain part is often only a pointer to it.
        choices = [[*_parts(choice)] for choice in part.iter_parts()]
        filled = (leaves for leaves in reversed(choices) if any(map(_has_text, leaves)))
        yield from next(filled, choices[-1] if choices else [])
    else:
        for child in part.iter_parts():
            yield from _parts(child)


def _is_body(part: EmailMessage) -> bool:
    kind = part.get_content_type()
    is_text = kind in ("text/plain", "text/html") or kind.startswith("multipart/")  # of no parts
    return is_text and not (part.is_attachment() or part.get_filename())


def _has_text(part: EmailMessage) -> bool:
    return _is_body(part) and bool(re.sub(rb"<[^<>]*>", b"", _bytes(part)).strip())


def _bytes(part: Any) -> bytes:
    if part.is_multipart():  # a forwarded message, or a report on a delivery
        policy = email.policy.compat32.clone(max_line_length=None)
        return b"".join(inner.as_bytes(policy=policy) for inner in part.get_payload())
    return part.get_payload(decode=True) or b""


def _declared(part: EmailMessage, options: Options) -> Options:
    declared = part.get_content_maintype() == "text" and codec_of(part.get_content_charset())
    return options._replace(encoding=declared or options.encoding)


def _text(part: EmailMessage, options: Options) -> str:
    text = _decoded(_bytes(part), _declared(part, options).encoding)
    if part.get_content_subtype() == "html":
        return visible_text(parse(text, xhtml=False))
    if str(part.get_param("format")).lower() == "flowed":  # a last space means that a line goes on
        text = re.sub(r"(?<!^--) \n", "" if part.get_param("delsp") else " ", text, flags=re.M)
    return text.strip()


def _decoded(data: bytes, encoding: str | None) -> str:
    try:
        return as_text(data, encoding).read()
    except UnicodeError as error:
        raise Unreadable(f"its text is not {encoding}, as it claims; save it again") from error


def _header(message: EmailMessage, name: str, options: Options) -> str:
    raw = next((str(v) for k, v in message.raw_items() if k.lower() == name.lower()), "")
    if name == "Date":
        with suppress(ValueError, OverflowError):
            return parsedate_to_datetime(raw).isoformat(" ")
    # Read as a subject is, since the parser of addresses fails on many that people have.
    text = raw[:MAX_HEADER_CHARS]
    if not text.isascii():
        text = _decoded(text.encode(errors="surrogateescape"), options.encoding)
    return " ".join(message.policy.header_fetch_parse("Subject", text).split())


def _name(part: EmailMessage, options: Options) -> str:
    kind, name = part.get_content_type(), part.get_filename() or ""
    name = _decoded(name.encode(errors="surrogateescape"), options.encoding)
    name = " ".join(re.split(r"[/\\]", name)[-1].split())
    if kind == "message/rfc822":
        return (name.removesuffix(".eml") or "forwarded") + ".eml"
    return name or "unnamed" + (mimetypes.guess_extension(kind) or ".bin")


def read_mailbox(stream: BinaryIO, options: Options) -> Contents:
    """A message at a time. `mailbox.mbox` needs a path, and knows no line numbers."""
    for number, (line, data) in enumerate(_messages(stream), 1):
        try:
            if len(data) > MAX_TEXT_BYTES:
                raise Unreadable(f"it is over the limit of {MAX_TEXT_BYTES // 10**6} MB; move it")
            for item in _parsed(bytes(data), options):
                if isinstance(item, Problem):
                    yield Problem(f"message {number}: {item.reason}")
                else:
                    yield item.with_metadata(message=number)._replace(row=line)
        except Unreadable as error:
            yield Problem(f"message {number}: {error}")


def _messages(stream: BinaryIO) -> Iterator[tuple[int, bytearray]]:
    """Each with its first line. One that is too long is cut short just past the limit."""
    first, line, message = 1, 1, bytearray()
    while piece := stream.readline(_BLOCK_BYTES):
        if MBOX_SEPARATOR.fullmatch(piece):
            if message.strip():
                yield first, message
            first, message = line, bytearray()
        elif len(message) <= MAX_TEXT_BYTES:
            message += piece[1:] if _QUOTED.match(piece) else piece
        line += piece.endswith(b"\n")
    if message.strip():
        yield first, message
