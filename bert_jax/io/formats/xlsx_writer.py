"""Writes a new Excel workbook, or the user's own with more columns. No text is a formula."""

import datetime
import itertools
import math
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any
from xml.sax.saxutils import escape

import openpyxl
from etils import epath
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.cell import get_column_letter

from bert_jax.errors import UserError
from bert_jax.io.formats import sheet_ranges, sheet_xml, xlsx
from bert_jax.io.formats.sheet_ranges import NewColumns
from bert_jax.io.formats.sheet_xml import XmlRow
from bert_jax.io.rows import as_text

_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MOST_CELL_CHARACTERS = 32_767
_SPANS = re.compile(rb"""\sspans=["'][^"']*["']""")
_STYLE = re.compile(rb"""\ss=["']\d+["']""")


def write_new(stream: Any, title: str, rows: Iterable[Sequence[Any]]) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet(title or None)

    def cell(value: Any, number: int) -> Any:
        is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
        # Excel has no time zones.
        if value is None or _is_number(value) or (is_time and not getattr(value, "tzinfo", None)):
            return value
        if isinstance(value, Decimal) and len(value.as_tuple().digits) <= 15:
            written = WriteOnlyCell(sheet, float(value))
            written.number_format = f"0.{'0' * len(f'{value:f}'.partition('.')[2])}".rstrip(".")
            return written
        written = WriteOnlyCell(sheet, text := _text(value, number))
        written.data_type = "s"  # Also where it starts with =.
        return written if text else None

    try:
        for number, row in enumerate(rows, 1):
            if number > xlsx.MAX_ROWS:
                raise UserError(
                    f"An .xlsx file holds {xlsx.MAX_ROWS:,} rows. Name a .csv as --output."
                )
            sheet.append([cell(value, number) for value in row])
    finally:
        sheet.close()  # Otherwise, after a failure, it complains when it is collected.
    with zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as archive:
        openpyxl.writer.excel.ExcelWriter(book, archive).write_data()


def write_wider(
    stream: Any, path: epath.Path, title: str, first_row: int, added: Iterable[Sequence[Any]]
) -> None:
    """Copies a workbook, with `added` to the right of one sheet's rows from `first_row` on.

    All else in it stays. openpyxl would lose what it does not know, and the formulas' values.
    """
    with xlsx.opened(path) as book:
        member = xlsx.member_of(book[title])
    with (
        path.open("rb") as packed,
        zipfile.ZipFile(packed) as old,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        header = next(added := iter(added))
        columns = NewColumns(first_row, 1 + _last_column(old, member), list(map(as_text, header)))
        tables = sheet_ranges.table_members(old, member)
        for entry in old.infolist():
            is_large = entry.file_size > 2**28
            with (
                old.open(entry) as source,
                new.open(entry.filename, "w", force_zip64=is_large) as target,
            ):
                if entry.filename == member:
                    target.writelines(_widened(source, columns, added))
                elif entry.filename in tables:
                    target.write(columns.in_table(source.read()))
                else:
                    shutil.copyfileobj(source, target)


def _last_column(archive: zipfile.ZipFile, member: str) -> int:
    """Of those with a value, a formula or a merged cell."""
    with archive.open(member) as stream:
        rows = (piece for piece in sheet_xml.pieces(stream) if isinstance(piece, XmlRow))
        filled = max(column for row in rows for column, cell in row.cells() if cell[3])
    return max([filled, *(merged[2] for merged in sheet_xml.marks(archive, member).merged)])


def _widened(source: Any, columns: NewColumns, added: Iterator[Sequence[Any]]) -> Iterator[bytes]:
    first_row, first_column = columns.header_row, columns.first
    number = first_row
    values: Sequence[Any] = columns.names
    for piece in sheet_xml.pieces(source):
        if isinstance(piece, bytes):
            yield columns.in_sheet(piece)
            continue
        while number < piece.number:
            number, values = number + 1, next(added, ())
        content = piece.content
        if number == piece.number and values:
            content = b"".join(_cells(piece, first_column, values, is_styled=number == first_row))
        attributes = _SPANS.sub(b"", piece.attributes)
        yield b"<%srow%s>%s</%srow>" % (piece.prefix, attributes, content, piece.prefix)
    for _ in added:  # Whoever gives them may have more to do at their end.
        pass


def _cells(
    row: XmlRow, first_column: int, values: Sequence[Any], is_styled: bool
) -> Iterator[bytes]:
    """The row's own, and the new ones in place of empty ones. A header looks like its neighbour."""
    own, prefix = list(row.cells()), row.prefix.decode()
    left = [cell for column, cell in own if column < first_column]
    style = _STYLE.search(left[-1][2]) if left and is_styled else None
    yield from (cell[0] for cell in left)
    for column, value in zip(itertools.count(first_column), values):
        start = f'<{prefix}c r="{get_column_letter(column)}{row.number}"'
        start += style[0].decode() if style else ""
        if _is_number(value) and not isinstance(value, bool):
            yield f"{start}><{prefix}v>{value}</{prefix}v></{prefix}c>".encode()
        elif text := escape(_text(value, row.number)):
            inline = f'<{prefix}is><{prefix}t xml:space="preserve">{text}</{prefix}t></{prefix}is>'
            yield f'{start} t="inlineStr">{inline}</{prefix}c>'.encode()
    yield from (cell[0] for column, cell in own if column >= first_column + len(values))


def _is_number(value: Any) -> bool:
    """Excel keeps 15 digits of one."""
    return isinstance(value, int | float) and math.isfinite(value) and abs(value) < 1e15


def _text(value: Any, row: int) -> str:
    text = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
    if len(text) > _MOST_CELL_CHARACTERS:
        raise UserError(
            f"Row {row} has a cell of over {_MOST_CELL_CHARACTERS:,} characters, which an .xlsx "
            "file cannot hold. Name a .csv or .parquet file as --output."
        )
    return text
