"""Reads text files as people save them: compressed, with a BOM, CRLF, UTF-16 or Latin-1."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath

from bert_jax.errors import UserError

MAX_LINE_CHARACTERS = 2**26

_log = logging.getLogger(__name__)
_ARCHIVES: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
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


def read_lines(path: epath.Path, longest: int = MAX_LINE_CHARACTERS) -> Iterator[str]:
    """Streams the lines, without their ends. Only CR and LF end a line: U+2028 does not."""
    number = 0
    seen_utf8 = seen_western = False
    try:
        with path.open("rb") as raw, _decoded(raw) as text:
            while line := text.readline(longest + 1):
                number += 1
                if "\0" in line:
                    raise UserError(
                        f"{path}, line {number}: has a NUL byte, so the file is binary, or UTF-16 "
                        "without a byte order mark. Give plain text in UTF-8."
                    )
                if len(line) > longest:
                    raise UserError(
                        f"{path}, line {number}: is over the limit of {longest:,} "
                        "characters. Break it into lines."
                    )
                if not line.isascii():
                    western = bool(_UNDECODED.search(line))
                    if western and not (seen_utf8 or seen_western):
                        _log.warning("%s is not UTF-8: reading it as Windows-1252/Latin-1.", path)
                    seen_western |= western
                    seen_utf8 |= not western
                    if (seen_utf8 and seen_western) or _UNDECODED_RUN.search(line):
                        raise UserError(
                            f"{path}, line {number}: the file is neither UTF-8 nor Latin-1 "
                            "throughout. Convert it to UTF-8, with iconv for example."
                        )
                    if western:
                        line = line.encode("utf-8", "surrogateescape").decode("cp1252")
                yield line.removesuffix("\n")
    except (OSError, EOFError, UnicodeError, lzma.LZMAError, zlib.error) as error:
        raise UserError(
            f"{path} cannot be read, near line {max(number, 1)}: {error}. "
            "Check that the file is there, whole, and in UTF-8."
        ) from None


def _decoded(stream: Any) -> io.TextIOWrapper:
    start = stream.read(8)
    stream.seek(0)
    for magic, unpack in _ARCHIVES.items():
        if re.match(magic, start):
            stream = unpack(stream)
            start = stream.read(8)
            stream.seek(0)
            break
    encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")
