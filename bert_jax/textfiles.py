"""Reads text files as people save them: compressed, with a BOM or CRLF, in any encoding."""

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

import chardet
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
_PIECE_CHARACTERS, _BLOCK_BYTES, _SAMPLE_BYTES = 2**18, 2**16, 256
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY|\x17rE)": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\\(\xb5/\xfd": zstd.open,
}
# A few bytes do not tell one code page from another, so only the commonest is taken unasked.
_UNASKED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOT_ASCII = re.compile(rb"[^\x01-\x7f]")
_OPTION = "name its encoding with data.encoding or --encoding, as in cp1251 or shift_jis"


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


def encoding_of(path: epath.Path, usual: str = "") -> str:
    """For a file that is read more than once, so that any warning is given once.

    `usual` is taken, without a warning, unless the file shows that it is Unicode.
    """
    with reading(path), path.open("rb") as file:
        found = (_detected(path, block, usual) for block in _blocks(decompressed(file)))
        return next(filter(None, found), usual or "utf-8")


def _blocks(stream: Peeked) -> Iterator[bytes]:
    buffered = io.BufferedReader(stream)
    while block := buffered.read(_BLOCK_BYTES):
        yield block if block.isascii() else block + buffered.read(_SAMPLE_BYTES)


def _detected(name: object, block: bytes, usual: str = "") -> str:
    """From the first bytes that are not ASCII. Empty if the block has none."""
    if not (found := _NOT_ASCII.search(block)):
        return ""
    sample = block[found.start() // 4 * 4 : found.start() + _SAMPLE_BYTES]
    encoding = chardet.detect(sample, include_encodings=_UNASKED)["encoding"] or "utf-8"
    if not encoding.lower().startswith("utf"):
        if usual:
            return usual
        _log.warning(
            "%s is not Unicode, and is read as %s. If that is wrong, %s.", name, encoding, _OPTION
        )
    return encoding.lower()


def read_lines(
    path: epath.Path, encoding: str = "", longest: int = MAX_LINE_CHARACTERS, keep_cr: bool = False
) -> Iterator[str]:
    """Streams the lines, without their ends. Only CR and LF end a line: U+2028 does not.

    With `keep_cr`, a line that ends in CRLF keeps its CR.
    """
    with reading(path), path.open("rb") as stream:
        pieces = read_pieces(path, decompressed(stream), encoding, keep_cr)
        yield from whole_lines(path, pieces, longest)


def read_pieces(
    name: object, stream: Peeked, encoding: str = "", keep_cr: bool = False
) -> Iterator[str]:
    """Streams the lines with a newline at their ends, a long one in several pieces."""
    check_encoding(encoding)
    newlines = io.IncrementalNewlineDecoder(None, translate=not keep_cr)
    decoder, rest, number = None, "", 1
    try:
        for block in itertools.chain(_blocks(stream), [b""]):
            if not decoder and (encoding := encoding or _detected(name, block)):
                decoder = codecs.getincrementaldecoder(encoding)()
            text = decoder.decode(block, not block) if decoder else block.decode()
            text = text.removeprefix("\ufeff") if number == 1 and not rest else text
            text = rest + re.sub("\r(?!\n)", "\n", newlines.decode(text, not block))
            *lines, rest = text.split("\n")
            if "\0" in text:
                raise _binary(name, number + text.partition("\0")[0].count("\n"))
            yield from (f"{line}\n" for line in lines)
            number += len(lines)
            if len(rest) > _PIECE_CHARACTERS or (rest and not block):
                yield rest
                rest = ""
    except UnicodeDecodeError as error:
        number += error.object[: error.start].count(b"\n")
        if encoding == "utf-8" and b"\0" in error.object:
            raise _binary(name, number) from None
        raise UserError(
            f"{name}, line {number}: cannot be read as {encoding} ({error.reason}). Correct the "
            f"line, or {_OPTION}."
        ) from None
    except READ_ERRORS as error:
        raise _unreadable(name, error, f", near line {number}") from None


def _binary(name: object, number: int) -> UserError:
    return UserError(f"{name}, line {number}: has a NUL byte, so it is binary. Give plain text.")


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
