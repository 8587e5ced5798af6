"""What openpyxl does not give of a workbook's sheet, from its XML: a row at a time."""

import dataclasses
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from openpyxl.utils.cell import column_index_from_string, range_boundaries

_CHUNK_BYTES = 2**20
_ROW = re.compile(rb"<((?:\w+:)?)row\b([^>]*?)(?:/>|>(.*?)</\1row>)", re.DOTALL)
_CELL = re.compile(rb"<((?:\w+:)?)c\b([^>]*?)(?:/>|>(.*?)</\1c>)", re.DOTALL)
_END_OF_ROW = re.compile(rb".*</(?:\w+:)?row>", re.DOTALL)
_PLACE = re.compile(rb"""\br=["']([A-Z]*)(\d*)""")
_MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")
# A formula whose result is an empty text has the type "str".
_NO_VALUE = re.compile(rb"(</(\w+:)?f>|<(\w+:)?f\b[^>]*/>)(<(\w+:)?v ?/>|<v></v>)?</(\w+:)?c>")


@dataclasses.dataclass(frozen=True)
class XmlRow:
    number: int
    # Of the namespace, with its colon.
    prefix: bytes
    attributes: bytes
    content: bytes

    def cells(self) -> Iterator[tuple[int, re.Match[bytes]]]:
        """Each with its column, from 1. The groups are its prefix, attributes and content."""
        column = 0
        for cell in _CELL.finditer(self.content):
            place = _PLACE.search(cell[2])
            column = column_index_from_string(place[1].decode()) if place else column + 1
            yield column, cell


@dataclasses.dataclass(frozen=True)
class Marks:
    # The first column, first row, last column and last row of each merged cell, from 1.
    merged: list[tuple[int, int, int, int]]
    # The row and column of each formula that has no saved value.
    uncomputed: set[tuple[int, int]]


def pieces(stream: Any) -> Iterator[XmlRow | bytes]:
    """The rows, and what stands around them."""
    rest, number = b"", 0
    while chunk := stream.read(max(_CHUNK_BYTES, len(rest))):
        rest += chunk
        end, at = whole.end() if (whole := _END_OF_ROW.match(rest)) else 0, 0
        for row in _ROW.finditer(rest, 0, end):
            place = _PLACE.search(row[2])
            number = int(place[2]) if place else number + 1
            yield rest[at : row.start()]
            yield XmlRow(number, row[1], row[2], row[3] or b"")
            at = row.end()
        rest = rest[at:]
    yield rest


def marks(archive: zipfile.ZipFile, member: str) -> Marks:
    found = Marks([], set())
    with archive.open(member) as stream:
        for piece in pieces(stream):
            if isinstance(piece, bytes):
                found.merged.extend(range_boundaries(x.decode()) for x in _MERGED.findall(piece))
            elif b"f>" in piece.content or b"f " in piece.content:
                for column, cell in piece.cells():
                    if _NO_VALUE.search(cell[0]) and b'"str"' not in cell[2]:
                        found.uncomputed.add((piece.number, column))
    return found
