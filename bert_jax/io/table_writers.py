"""Writes a table that was read, with more columns, as CSV, TSV, JSON Lines, Parquet or .xlsx.

No cell runs as a formula when a spreadsheet opens it.
"""

import codecs
import csv
import datetime
import io
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from bert_jax import textfiles
from bert_jax.errors import UserError
from bert_jax.io.rows import as_text
from bert_jax.io.tables import Table

# The table's cells, and then those of the added columns.
Rows = Iterable[list[Any]]
# The type of each added column's values, by its name.
Added = Mapping[str, type]

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-]?([.,]?\d[\d.,]*([eE][+-]?\d+)?%?)?\s*")
_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_MOST_CELL_CHARACTERS, _GROUP_ROWS = 32_767, 2**14

_log = logging.getLogger(__name__)


def writer_for(name: str | None) -> Callable[[Any, Table, Added, Rows], None]:
    """By the name's extension. Standard output gets CSV, with the separator that was read."""
    writers = {"csv": _csv, "tsv": _tsv, "jsonl": _json_lines, "parquet": _parquet, "xlsx": _xlsx}
    if not name:
        return _delimited
    if (kind := name.rpartition(".")[2].lower()) not in writers:
        raise UserError(f"--output is {name}. For a table it must end in .{', .'.join(writers)}.")
    return writers[kind]


def _csv(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    is_other = codecs.lookup(table.encoding or "utf-8").name != "utf-8"
    has_mark = table.path.exists() and textfiles.head(table.path).startswith(_MARKS)
    if table.format == "xlsx" or is_other or has_mark:
        stream.write(codecs.BOM_UTF8)  # It came from a spreadsheet, which needs this to see UTF-8.
    _delimited(stream, table, added, rows, ";" if table.delimiter == ";" else ",")


def _tsv(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    _delimited(stream, table, added, rows, "\t")


def _with_header(table: Table, added: Added, rows: Rows) -> Rows:
    return itertools.chain([[*table.header, *added]], rows) if table.has_header else rows


def _delimited(stream: Any, table: Table, added: Added, rows: Rows, delimiter: str = "") -> None:
    delimiter, escaped = delimiter or table.delimiter or ",", 0

    def inert(cell: Any) -> str:
        nonlocal escaped
        safe = without_formula(text := as_text(cell))
        escaped += safe != text
        return safe

    writer = csv.writer(codecs.getwriter("utf-8")(stream, "backslashreplace"), delimiter=delimiter)
    writer.writerows(list(map(inert, row)) for row in _with_header(table, added, rows))
    if escaped:
        _log.warning(
            "%d cell(s) would have run as formulas in a spreadsheet, and now start with '. "
            "An .xlsx, .parquet or .jsonl output keeps them as they are.",
            escaped,
        )


def without_formula(text: str) -> str:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        numbered = itertools.chain([name], (f"{name}.{i}" for i in itertools.count(1)))
        found[next(each for each in numbered if each not in found)] = None
    return list(found)


def _json_lines(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    names = _distinct([*table.header, *added])
    for cells in rows:
        row = [None if cell != cell else cell for cell in cells]  # JSON has no NaN.
        line = json.dumps(dict(zip(names, row, strict=True)), ensure_ascii=False, default=as_text)
        stream.write(line.encode(errors="backslashreplace") + b"\n")


def _parquet(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    """The columns of a Parquet file keep their types. Those of any other file are text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from bert_jax.io.formats import parquet

    is_parquet, width = table.format == "parquet", len(table.header)
    names = _distinct([*table.header, *added])[:width]
    own = (
        parquet.schema_of(table.path) if is_parquet else pa.schema((x, pa.string()) for x in names)
    )
    kinds = {int: pa.int64(), float: pa.float64()}
    more = [pa.field(name, kinds.get(kind, pa.string())) for name, kind in added.items()]
    schema = pa.schema([*own, *more], own.metadata)

    def array(values: Iterable[Any], kind: Any) -> Any:
        if kind == pa.string():
            values = [
                x if x is None else as_text(x).encode(errors="backslashreplace") for x in values
            ]
        return pa.array(values, kind)

    remaining = iter(rows)
    batches = parquet.read_batches(table.path) if is_parquet else itertools.repeat(None)
    with pq.ParquetWriter(stream, schema) as writer:
        for batch in batches:
            kept = [] if batch is None else batch.columns
            if not (
                group := list(itertools.islice(remaining, len(kept[0]) if kept else _GROUP_ROWS))
            ):
                break
            columns = list(zip(*group, strict=True))[len(kept) :]
            arrays = [*kept, *map(array, columns, schema.types[len(kept) :])]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def _xlsx(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    from bert_jax.io.formats.xlsx import MAX_ROWS

    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet(table.sheet or None)

    def cell(value: Any, number: int) -> Any:
        is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
        # Excel has no time zones, and keeps 15 digits of a number.
        if value is None or isinstance(value, int | float) and abs(value) < 1e15:
            return value
        if is_time and not getattr(value, "tzinfo", None):
            return value
        text = _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
        if len(text) > _MOST_CELL_CHARACTERS:
            raise UserError(
                f"Row {number} has a cell of over {_MOST_CELL_CHARACTERS:,} characters, which "
                "an .xlsx file cannot hold. Name a .csv or .parquet file as --output."
            )
        written = WriteOnlyCell(sheet, text)
        written.data_type = "s"  # Also where it starts with =.
        return written if text else None

    try:
        for number, row in enumerate(_with_header(table, added, rows), 1):
            if number > MAX_ROWS:
                raise UserError(f"An .xlsx file holds {MAX_ROWS:,} rows. Name a .csv as --output.")
            sheet.append([cell(value, number) for value in row])
    except BaseException:
        sheet.close()  # Otherwise it complains when it is collected.
        raise
    archive = io.BytesIO()  # Writing a zip file takes seeks, which a bucket's stream refuses.
    book.save(archive)
    stream.write(archive.getvalue())
