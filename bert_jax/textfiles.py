"""Reads text files as people save them: compressed, with a BOM or CRLF, in a named encoding."""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import itertools
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import webencodings
from etils import epath

from bert_jax.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_CHARACTERS = 2**26
# What a failed read raises, with or without compression.
READ_ERRORS = (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error, zstd.ZstdError)

_PIECE_CHARACTERS = 2**18
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\\(\xb5/\xfd": zstd.open,
}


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
        f"{name} cannot be read{where}: {error}. Check that the file is there, and not "
        "truncated or damaged."
    )


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise UserError(
            f"The encoding is {encoding!r}, which Python does not know. Give data.encoding or "
            "--encoding a name such as utf-8, cp1251 or shift_jis."
        ) from None


def head(path: epath.Path) -> bytes:
    """The first bytes of a file, or of what it unpacks to."""
    with reading(path), path.open("rb") as file:
        return decompressed(file).head


def read_lines(
    path: epath.Path, encoding: str = "", longest: int = MAX_LINE_CHARACTERS, keep_cr: bool = False
) -> Iterator[str]:
    """Streams the lines, without their ends. Only CR and LF end a line: U+2028 does not.

    With `keep_cr`, a line that ends in CRLF keeps its CR.
    """
    with reading(path), path.open("rb") as stream:
        pieces = read_pieces(path, decompressed(stream), encoding, keep_cr, longest + 1)
        yield from whole_lines(path, pieces, longest)


def read_pieces(
    name: object,
    stream: Peeked,
    encoding: str = "",
    keep_cr: bool = False,
    longest: int = _PIECE_CHARACTERS,
) -> Iterator[str]:
    """Streams the lines with a newline at their ends, a long one in several pieces.

    The text is in `encoding`, or else UTF-8, unless a byte order mark says otherwise.
    """
    check_encoding(encoding)
    named = webencodings.Encoding(encoding, codecs.lookup(encoding or "utf-8"))
    codec = webencodings.decode(stream.head, named, "ignore")[1].codec_info.name
    text = io.TextIOWrapper(io.BufferedReader(stream), codec, newline="" if keep_cr else None)
    number = 1
    try:
        pieces = iter(functools.partial(text.readline, longest), "")
        for piece in itertools.chain([next(pieces, "").removeprefix("\ufeff")], pieces):
            if "\0" in piece:
                raise UserError(f"{name}, line {number}: has a NUL byte, so it {_remedy(codec)}")
            if piece:
                yield piece[:-1] + "\n" if piece[-1] == "\r" else piece
                number += piece[-1] in "\r\n"
    except UnicodeDecodeError as error:
        number += error.object[: error.start].count(b"\n")
        raise UserError(f"{name}, line {number}: {_remedy(codec)}") from None
    except READ_ERRORS as error:
        raise _unreadable(name, error, f", near line {number}") from None


def _remedy(codec: str) -> str:
    return (
        f"cannot be read as {codec}. If it is text, name its encoding with data.encoding or "
        "--encoding, as in cp1252, cp1251 or shift_jis. That holds for all files, so if they "
        "differ, save this one as UTF-8."
    )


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
    """CSV or TSV, compressed or not, or a spreadsheet."""
    return bool(re.search(r"\.([ct]sv(\.\w+)?|xls[xm]?|ods)$", name, re.I))
