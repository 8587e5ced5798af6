"""The rows of a sheet of an Excel workbook. A formula gives the value that was saved with it."""

import contextlib
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import openpyxl
from etils import epath
from openpyxl.utils.escape import unescape

from bert_jax.errors import UserError
from bert_jax.io.rows import Cells, check_unpacked, unpacked_limit

MAX_ROWS = 2**20  # Excel's own.

# Such as 000 or "T-"000, which shows the number 7 as an id.
_ID_FORMAT = re.compile(r'("[^"]*"|\\.|[0 -])+')
_EMPTY_FORMULA = re.compile(rb"</f>(<v ?/>|<v></v>)?</c>")

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def opened(path: epath.Path) -> Iterator[Any]:
    """Refuses a workbook that unpacks past the limit, without unpacking it."""
    try:
        with path.open("rb") as stream:
            size = sum(member.file_size for member in zipfile.ZipFile(stream).infolist())
            check_unpacked(path, size, unpacked_limit(path.stat().length))
            with warnings.catch_warnings(action="ignore"):  # They are about styles.
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            yield book
    except UserError:
        raise
    except Exception as error:  # openpyxl passes on the errors of whatever it calls.
        raise UserError(
            f"{path} is no .xlsx workbook, or is damaged ({str(error)[:200]}). Save it again, as "
            ".xlsx or CSV."
        ) from None


def warn_of_empty_formulas(path: epath.Path) -> None:
    """A library that writes a formula does not compute it."""
    with path.open("rb") as stream, zipfile.ZipFile(stream) as archive:
        sheets = [name for name in archive.namelist() if name.startswith("xl/worksheets/sheet")]
        if any(_EMPTY_FORMULA.search(archive.open(name).read(2**22)) for name in sheets):
            _log.warning(
                "%s has formulas without a saved value, which are read as empty cells. To compute "
                "them, open and save it in a spreadsheet.",
                path,
            )


def read_rows(path: epath.Path, sheet: str) -> Cells:
    with opened(path) as book:
        yield from rows_of(path, book[sheet])


def rows_of(path: epath.Path, sheet: Any) -> Cells:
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
    if type(value) is int and value >= 0 and _ID_FORMAT.fullmatch(form := cell.number_format):
        parts = re.findall(r'"[^"]*"|\\?.', form)
        if len(digits := str(value).zfill(parts.count("0"))) == parts.count("0") > 1:
            each = iter(digits)
            return "".join(next(each) if part == "0" else part.strip('"\\') for part in parts)
    return value
