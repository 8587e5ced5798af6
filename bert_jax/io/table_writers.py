"""Writes a new table, or one that was read with more columns, in the format of the output's name.

No cell runs as a formula when a spreadsheet opens it.
"""

import codecs
import csv
import itertools
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from typing import Any

from etils import epath

from bert_jax import textfiles
from bert_jax.io.rows import as_text
from bert_jax.io.tables import Table

# The table's cells, and then those of the added columns.
Rows = Iterable[list[Any]]
# The type of each added column's values, by its name.
Added = Mapping[str, Any]
Writer = Callable[[Any, Table, Added, Rows], None]

# In place of a table that was read, where all columns are added.
NEW = Table(epath.Path(), "", (), lambda: iter(()), "")

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"\s*[+-]?[$€£¥]?([.,]?\d[\d.,]*([eE][+-]?\d+)?\s?[%$€£¥]?)?\s*")
_MARKS = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
_GROUP_ROWS = 2**12

_log = logging.getLogger(__name__)


def _csv(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    is_other = codecs.lookup(table.encoding or "utf-8").name != "utf-8"
    has_mark = table is not NEW and textfiles.head(table.path).startswith(_MARKS)
    if table.format == "xlsx" or is_other or has_mark:
        stream.write(codecs.BOM_UTF8)  # It came from a spreadsheet, which needs this to see UTF-8.
    _delimited(stream, table, added, rows, ";" if table.delimiter == ";" else ",")


def _tsv(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    _delimited(stream, table, added, rows, "\t")


def _as_read(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    _delimited(stream, table, added, rows, table.delimiter or ",")


def _with_header(table: Table, added: Added, rows: Rows) -> Rows:
    return itertools.chain([[*table.header, *added]], rows) if table.has_header else rows


def _delimited(stream: Any, table: Table, added: Added, rows: Rows, delimiter: str) -> None:
    escaped = 0

    def inert(cell: Any) -> str:
        nonlocal escaped
        if isinstance(cell, float) and delimiter == ";":  # Such a spreadsheet has a decimal comma.
            return as_text(cell).replace(".", ",")
        safe = without_formula(text := as_text(cell), reversibly=table is NEW)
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


def without_formula(text: str, reversibly: bool = False) -> str:
    """A spreadsheet would run text that starts like a formula. `with_formula` undoes this."""
    bare = text.lstrip("'") if reversibly else text
    return f"'{text}" if _FORMULA.match(bare) and not _NUMBER.fullmatch(bare) else text


def with_formula(text: str) -> str:
    is_escaped = text.startswith("'") and without_formula(text[1:], reversibly=True) == text
    return text[1:] if is_escaped else text


def _distinct(names: Iterable[str]) -> list[str]:
    found: dict[str, None] = {}
    for name in names:
        numbered = itertools.chain([name], (f"{name}.{i}" for i in itertools.count(1)))
        found[next(each for each in numbered if each not in found)] = None
    return list(found)


def _json_lines(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    write_json_lines(stream, _records(table, added, rows))


def _json_array(stream: Any, table: Table, added: Added, rows: Rows) -> None:
    write_json_array(stream, _records(table, added, rows))


def _records(table: Table, added: Added, rows: Rows) -> Iterable[dict[str, Any]]:
    names = _distinct([*table.header, *added])
    return (dict(zip(names, cells, strict=True)) for cells in rows)


def write_json_lines(stream: Any, records: Iterable[Mapping[str, Any]]) -> None:
    for record in records:
        stream.write(_json(record) + b"\n")


def write_json_array(stream: Any, records: Iterable[Mapping[str, Any]]) -> None:
    stream.write(b"[")
    for number, record in enumerate(records):
        stream.write((b",\n" if number else b"\n") + _json(record))
    stream.write(b"\n]\n")


def _json(record: Mapping[str, Any]) -> bytes:
    try:
        text = json.dumps(record, ensure_ascii=False, default=as_text, allow_nan=False)
    except ValueError:
        return _json(_finite(record))
    return text.encode(errors="backslashreplace")


def _finite(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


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
    kinds = {int: pa.int64(), float: pa.float64(), list[float]: pa.list_(pa.float32())}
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
    from bert_jax.io.formats import xlsx_writer

    width = len(table.header)
    # Excel would not open a workbook that has macros under this name.
    if table.format == "xlsx" and table.path.suffix.lower() != ".xlsm":
        new_cells = (row[width:] for row in _with_header(table, added, rows))
        first_row = max(table.header_line, 1)
        xlsx_writer.write_wider(stream, table.path, table.sheet, first_row, new_cells)
        return
    if table.format == "text":
        mark = "," if table.delimiter == ";" else "."
        rows = ([*(_typed(cell, mark) for cell in row[:width]), *row[width:]] for row in rows)
    xlsx_writer.write_new(stream, table.sheet, _with_header(table, added, rows))


def _typed(cell: str | None, decimal_mark: str) -> Any:
    """A number, where that loses none of its digits. So 007 stays text."""
    found = cell and re.fullmatch(rf"-?(0|[1-9]\d*)([{decimal_mark}]\d+)?", cell, re.ASCII)
    if not (cell and found and len(cell) <= 15):
        return cell
    return Decimal(cell.replace(",", ".")) if found[2] else int(cell)


# By the extension of an output's name.
WRITERS: dict[str, Writer] = {"csv": _csv, "tsv": _tsv, "parquet": _parquet, "xlsx": _xlsx}
WRITERS |= {"jsonl": _json_lines, "json": _json_array, "": _as_read}
# For records with lists or objects in them.
JSON_WRITERS = {"jsonl": write_json_lines, "json": write_json_array, "": write_json_lines}
