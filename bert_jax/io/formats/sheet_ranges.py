"""Makes a sheet's table and filter take in new columns, so that a sort moves whole rows."""

import dataclasses
import posixpath
import re
import zipfile
from collections.abc import Sequence
from xml.sax.saxutils import quoteattr

from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.utils.cell import column_index_from_string, get_column_letter

_DIMENSION = re.compile(
    rb"""(dimension ref=["'][A-Z]+\d+:)[A-Z]+|(dimension ref=["'])[A-Z]+(?=\d+["'])"""
)
_RANGE = re.compile(rb"""(<(?:\w+:)?(?:table|autoFilter)\b[^>]*?\sref=["'][A-Z]+(\d+):)([A-Z]+)""")
_COLUMNS = re.compile(rb"<(?:\w+:)?col\s[^>]*>")
_HIDDEN = re.compile(rb"""\shidden=["'](?:1|true)["']""")
_BOUND = re.compile(rb"""\s(min|max)=["'](\d+)["']""")


@dataclasses.dataclass(frozen=True)
class NewColumns:
    # Both count from 1.
    header_row: int
    first: int
    names: Sequence[str]

    @property
    def _last(self) -> int:
        return self.first + len(self.names) - 1

    def in_sheet(self, xml: bytes) -> bytes:
        """For what stands around the rows."""
        last = get_column_letter(self._last).encode()
        xml = _DIMENSION.sub(lambda found: (found[1] or found[2] + b"A1:") + last, xml)
        return _COLUMNS.sub(self._shown, _RANGE.sub(self._wider, xml))

    def in_table(self, xml: bytes) -> bytes:
        if (wider := _RANGE.sub(self._wider, xml)) == xml:
            return xml
        ids = list(map(int, re.findall(rb"""tableColumn\s[^>]*?\bid=["'](\d+)""", xml)))
        added = "".join(
            rf'<\1tableColumn id="{number}" name={quoteattr(name)}/>'
            for number, name in enumerate(
                (x.replace("\\", r"\\") for x in self.names), max(ids) + 1
            )
        )
        count = b'tableColumns count="%d"' % (len(ids) + len(self.names))
        wider = re.sub(rb"""tableColumns count=["']\d+["']""", count, wider)
        return re.sub(rb"</((?:\w+:)?)tableColumns>", added.encode() + rb"\g<0>", wider)

    def _wider(self, found: re.Match[bytes]) -> bytes:
        """Only a range that starts at the header, and that the new columns adjoin."""
        corner = int(found[2]), column_index_from_string(found[3].decode()) + 1
        adjoins = corner == (self.header_row, self.first)
        return found[1] + get_column_letter(self._last).encode() if adjoins else found[0]

    def _shown(self, found: re.Match[bytes]) -> bytes:
        """A run of hidden columns, less the new ones."""
        bounds = {name: int(value) for name, value in _BOUND.findall(found[0])}
        if not (_HIDDEN.search(found[0]) and found[0].endswith(b"/>")):
            return found[0]
        low, high, rest = bounds[b"min"], bounds[b"max"], _BOUND.sub(b"", found[0])[:-2]
        sides = (low, min(high, self.first - 1)), (max(low, self._last + 1), high)
        return b"".join(rest + b' min="%d" max="%d"/>' % (a, b) for a, b in sides if a <= b)


def table_members(archive: zipfile.ZipFile, sheet: str) -> set[str]:
    if (relations := get_rels_path(sheet)) not in archive.namelist():
        return set()
    parts = get_dependents(archive, relations)
    return {posixpath.normpath(part.target) for part in parts if part.Type.endswith("/table")}
