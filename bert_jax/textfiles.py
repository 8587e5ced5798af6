"""Reads text files as people save them: compressed, with a BOM, CRLF, UTF-16 or Latin-1."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import logging
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from etils import epath

from bert_jax.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_CHARACTERS = 2**26
# What a failed read raises, with or without compression.
READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zstd.ZstdError)

_log = logging.getLogger(__name__)
_PIECE_CHARACTERS = 2**18
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\\(\xb5/\xfd": zstd.open,
}
# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
# Western text has an accent here and there. A run of high bytes is some other code page.
_UNDECODED_RUN = re.compile("[\udc80-\udcff]{5}")


class Peeked(io.RawIOBase):
    """A stream that shows its first bytes as `head`. It needs only `read` of the one it wraps."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.head: bytes = stream.read(512)
        self._unread = self.head

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._stream.read(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def decompressed(stream: Any) -> Peeked:
    peeked = Peeked(stream)
    for magic, unpack in _COMPRESSIONS.items():
        if re.match(magic, peeked.head):
            return Peeked(unpack(io.BufferedReader(peeked)))
    return peeked


@contextlib.contextmanager
def reading(name: object, errors: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Names the file in the error of a failed read."""
    try:
        yield
    except READ_ERRORS + errors as error:
        raise _unreadable(name, error) from None


def _unreadable(name: object, error: Exception, where: str = "") -> UserError:
    return UserError(
        f"{name} cannot be read{where}: {error}. Check that the file is there, not truncated or "
        "damaged, and in UTF-8."
    )


def read_lines(path: epath.Path, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Streams the lines, without their ends. Only CR and LF end a line: U+2028 does not."""
    with reading(path), path.open("rb") as stream:
        yield from whole_lines(path, read_pieces(path, decompressed(stream)), longest)


def read_pieces(name: object, stream: Peeked) -> Iterator[str]:
    """Streams the lines with a newline at their ends, a long one in several pieces."""
    encoding = next((n for mark, n in _MARKS.items() if stream.head.startswith(mark)), "utf-8-sig")
    text = io.TextIOWrapper(io.BufferedReader(stream, 2**16), encoding, errors="surrogateescape")
    number = 1
    seen_utf8 = seen_western = False
    try:
        while piece := text.readline(_PIECE_CHARACTERS):
            if "\0" in piece:
                raise UserError(
                    f"{name}, line {number}: has a NUL byte, so the file is binary, or UTF-16 "
                    "without a byte order mark. Give plain text in UTF-8."
                )
            if not piece.isascii():
                western = bool(_UNDECODED.search(piece))
                if western and not (seen_utf8 or seen_western):
                    _log.warning("%s is not UTF-8: reading it as Windows-1252/Latin-1.", name)
                seen_western |= western
                seen_utf8 |= not western
                if western and _UNDECODED_RUN.search(piece) or (seen_utf8 and seen_western):
                    raise UserError(
                        f"{name}, line {number}: the file is neither UTF-8 nor Latin-1 "
                        "throughout. Convert it to UTF-8, with iconv for example."
                    )
                if western:
                    piece = piece.encode("utf-8", "surrogateescape").decode("cp1252")
            yield piece
            number += piece[-1] == "\n"
    except READ_ERRORS as error:
        raise _unreadable(name, error, f", near line {number}") from None


def whole_lines(
    name: object, pieces: Iterable[str], longest: int = MAX_LINE_CHARACTERS
) -> Iterator[str]:
    begun: list[str] = []
    number, size = 1, 0
    for piece in pieces:
        if (size := size + len(piece)) > longest:
            raise UserError(
                f"{name}, line {number}: is over the limit of {longest:,} characters. "
                "Break it into lines."
            )
        begun.append(piece)
        if piece[-1] == "\n":
            yield "".join(begun)[:-1]
            begun, number, size = [], number + 1, 0
    if begun:
        yield "".join(begun)


def is_json_lines(name: object, first_lines: Iterable[str]) -> bool:
    """Also below a title, so that the title is refused, and the JSON is not taken for prose."""
    start = "\n".join(itertools.islice(filter(None, map(str.strip, first_lines)), 3))
    if re.match(r'\[\s*\{|\{\n|\[\n"', start):
        raise UserError(f'{name} is one JSON value. Give JSON Lines, with a "text" field in each.')
    return bool(re.search(r'^\{ *"', start, re.M))


def is_named_as_table(name: str) -> bool:
    """CSV or TSV, compressed or not."""
    return bool(re.search(r"\.[ct]sv(\.\w+)?$", name, re.I))
