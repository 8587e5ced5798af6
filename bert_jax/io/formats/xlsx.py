"""The rows of a sheet of an Excel workbook, as Excel shows them."""

import contextlib
import re
import zipfile
from collections.abc import Iterator
from typing import Any

from etils import epath
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS
from openpyxl.xml.functions import iterparse

from bert_jax.errors import UserError
from bert_jax.io.formats import sheet_xml
from bert_jax.io.rows import UNCOMPUTED, Cells, check_unpacked, unpacked_limit
from bert_jax.runtime import process

MAX_ROWS = 2**20  # Excel's own.

# Such as 000 or "T-"000, which shows the number 7 as an id.
_ID_FORMAT = re.compile(r'("[^"]*"|\\.|[0 -])+')


class _Reader(ExcelReader):
    def read_strings(self) -> None:
        """openpyxl's own drops the escape by which a text says `_x000D_` and means just that."""
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as stream:
                for _, node in iterparse(stream):
                    if node.tag == f"{{{SHEET_MAIN_NS}}}si":
                        self.shared_strings.append(Text.from_tree(node).content)
                        node.clear()


@contextlib.contextmanager
def opened(path: epath.Path) -> Iterator[Any]:
    """Refuses a workbook that unpacks past the limit, without unpacking it."""
    process.ignore_warnings_of("openpyxl")  # They are about styles and extensions.
    try:
        with path.open("rb") as stream:
            size = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            check_unpacked(path, size, unpacked_limit(path.stat().length))
            reader = _Reader(stream, read_only=True, data_only=True)
            reader.read()
            if not reader.wb.worksheets:
                raise UserError(
                    f"{path} has no sheet that can be read, as happens with Strict Open XML. Save "
                    "it as a plain Excel workbook, or as CSV."
                )
            yield reader.wb
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on the errors of whatever it calls.
        raise UserError(
            f"{path} is no .xlsx workbook, or is damaged ({str(error)[:200]}). Save it again, as "
            ".xlsx or CSV."
        ) from None


def member_of(sheet: Any) -> str:
    """Its name in the archive."""
    return sheet._worksheet_path


def read_rows(path: epath.Path, name: str) -> Cells:
    """A merged cell has its value in each of its rows. A formula has the one that was saved."""
    with opened(path) as book:
        marks = sheet_xml.marks(book._archive, member_of(book[name]))
        waiting = sorted(marks.merged, key=lambda merged: -merged[1])
        # For a column, the last row of the merged cell that has begun in it, and its value.
        running: dict[int, tuple[int, Any]] = {}
        for number, values in rows_of(path, book[name]):
            for column in range(1, len(values) + 1) if marks.uncomputed else ():
                if (number, column) in marks.uncomputed:
                    values[column - 1] = UNCOMPUTED
            while waiting and waiting[-1][1] <= number:
                column, _, _, last_row = waiting.pop()
                if column <= len(values):
                    running[column] = last_row, values[column - 1]
            for column, (last_row, value) in running.items():
                if number <= last_row:
                    values += [None] * (column - len(values))
                    values[column - 1] = value
            yield number, values


def rows_of(path: epath.Path, sheet: Any) -> Cells:
    """The cells as they are stored."""
    sheet.reset_dimensions()  # Some programs record too few rows.
    size, limit = 0, unpacked_limit(path.stat().length)
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS:
            raise UserError(f"{path} has over {MAX_ROWS:,} rows, so it is damaged. Save it again.")
        values = list(map(_value, cells))
        # A text is stored once, however many cells repeat it.
        size += sum(len(value) if isinstance(value, str) else 1 for value in values)
        check_unpacked(path, size, limit)
        yield number, values


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return unescape(value) if "_x" in value else value
    if type(value) is int and value >= 0 and _ID_FORMAT.fullmatch(form := _number_format(cell)):
        parts = re.findall(r'"[^"]*"|\\?.', form)
        if len(digits := str(value).zfill(parts.count("0"))) == parts.count("0") > 1:
            each = iter(digits)
            return "".join(next(each) if part == "0" else part.strip('"\\') for part in parts)
    return value


def _number_format(cell: Any) -> str:
    try:
        return cell.number_format
    except IndexError:  # The cell names a style that the workbook lacks.
        return ""
