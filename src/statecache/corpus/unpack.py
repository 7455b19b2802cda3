"""Open gzip and zip files, once it is known that they unpack within the limits."""

import gzip
import io
import zipfile
from collections.abc import Iterable
from typing import BinaryIO

from statecache.corpus.contents import (
    MAX_FILE_BYTES,
    MAX_TEXT_BYTES,
    Unreadable,
    naming_damage,
    require_within,
)

BLOCK_BYTES = 1 << 20
LOCKED = "it is locked with a password; save a copy without one"


class _Gzip(gzip.GzipFile):
    """Names damage wherever it is met, for the file may change between two passes."""

    def read(self, size: int | None = -1) -> bytes:
        with naming_damage("gzip"):
            return super().read(size)


def open_gzip(file: BinaryIO, limit: int) -> io.BufferedReader:
    """The size in gzip's trailer wraps at 4 GiB and covers one member, so a first pass counts."""
    unpacked = _Gzip(fileobj=file, mode="rb")
    while unpacked.read(BLOCK_BYTES):
        require_within(unpacked.tell(), limit, "unpacked, it is")
    unpacked.rewind()
    return io.BufferedReader(unpacked, BLOCK_BYTES)


def open_zip(file: BinaryIO) -> zipfile.ZipFile:
    """`zipfile` gives no more of a member than its declared size, so that can be trusted."""
    archive = zipfile.ZipFile(file)
    members = archive.infolist()
    if any(member.flag_bits & 1 for member in members):
        raise Unreadable(LOCKED)
    if {member.compress_type for member in members} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        # DOCX and EPUB allow no others, and `zipfile` unpacks those without a bound.
        raise zipfile.BadZipFile("it is not compressed with deflate")
    require_within(sum(member.file_size for member in members), MAX_FILE_BYTES, "unpacked, it is")
    return archive


def require_parsable(markup: Iterable[zipfile.ZipInfo]) -> None:
    size = sum(member.file_size for member in markup)
    require_within(size, MAX_TEXT_BYTES, "unpacked, its text is")
