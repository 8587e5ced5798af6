"""Finds the header of a CSV, TSV, JSON Lines, Parquet or .xlsx file, and reads its columns."""

import collections
import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from etils import epath

from bert_jax import textfiles
from bert_jax.errors import UserError
from bert_jax.io.formats import json_records, label_studio
from bert_jax.io.formats.delimited import Delimited, first_fields
from bert_jax.io.rows import UNCOMPUTED, Cells, Number, Row, Unlabelled, as_text

_HEADER_SEARCH_LINES = 50
_MOST_COLUMNS = 2**14  # Excel's own.
_PARQUET, _ZIP, _OLD_EXCEL = b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class File:
    """A user's file, with the keys or flags that say how to open it."""

    path: epath.Path
    encoding: str = ""
    sheet: str = ""

    def __str__(self) -> str:
        return str(self.path)


def plain(name: str) -> str:
    """A column's name without its letter case, spacing and quotation marks."""
    return re.sub(r"[\s_\"\ufeff-]", "", name).lower()


@dataclasses.dataclass(frozen=True)
class Table:
    path: epath.Path
    # "text", "json", "parquet" or "xlsx".
    format: str
    # The names as they are written. Without a header the columns are "1", "2" and so on.
    header: tuple[str, ...]
    # Streams the rows below the header. A row may have fewer cells than the header, or none.
    rows: Callable[[], Cells]
    first_line: str
    has_header: bool = True
    # Whether a line above the header is as wide as it, so that the header may be a row of data.
    doubtful: bool = False
    # Of a text file or a workbook, from 1.
    header_line: int = 0
    # Of a text file.
    delimiter: str = ""
    encoding: str = ""
    # Of a workbook.
    sheet: str = ""
    # For a column that holds the numbers of classes, their names.
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The `plain` names, without the empty ones that a spreadsheet leaves at the end."""
        return tuple(map(plain, _trimmed(self.header)))

    @functools.cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices = collections.defaultdict(list)
        for index, name in enumerate(self.names):
            indices[name].append(index)
        return dict(indices)

    def has(self, *columns: str) -> bool:
        return all(plain(column) in self._indices for column in columns)

    def find(self, usual: Iterable[str], named: str | None = "") -> str:
        """The column that the user `named`, or else the first of the usual ones. Empty if none."""
        return next((name for name in ([named] if named else usual) if self.has(name)), "")

    def others(self, columns: Iterable[str]) -> list[str]:
        """The named columns beside those, as they are written."""
        taken = {self.index(column) for column in columns}
        return [self.header[i] for i, name in enumerate(self.names) if name and i not in taken]

    def index(self, column: str) -> int:
        found = self._indices[plain(column)]
        exact = [i for i in found if self.header[i] == column]
        if len(found) > 1 and len(exact) != 1:
            raise UserError(f"{self.path} has two columns named {column}. Rename one.")
        return (exact or found)[0]

    def lacks(self, wanted: str, remedy: str) -> UserError:
        """The error for a file without the columns that its reader needs."""
        start = self.first_line[:200]
        return Unlabelled(f"{self.path} has no header with {wanted}. It starts {start!r}. {remedy}")

    def repeats_header(self, cells: Sequence[Any]) -> bool:
        names = (plain(as_text(cell)) for cell in itertools.chain(cells, itertools.repeat("")))
        may_repeat = self.has_header and len(self.names) > 1
        return may_repeat and all(a == b for a, b in zip(self.names, names, strict=False))

    def cells(self, columns: Sequence[str]) -> Iterator[tuple[Row, list[Any]]]:
        """Those columns of each row, but for empty rows and a header that is repeated."""
        picks, origin, count = [self.index(column) for column in columns], str(self.path), 0
        for line, cells in self.rows():
            if not any(cell is UNCOMPUTED or as_text(cell).strip() for cell in cells):
                continue
            if self.repeats_header(cells):
                _log.warning("%s, line %d: repeats the header, and is left out.", origin, line)
                continue
            count += 1
            row, picked = (
                Row(origin, line, []),
                [cells[i] if i < len(cells) else None for i in picks],
            )
            check_computed(row, picked)
            yield row, picked
        if not count:
            raise UserError(f"{self.path} has a header and no rows. Give a file with examples.")

    def annotated(self) -> "Table":
        """Of an export of Label Studio, without the tasks that nobody has annotated yet."""
        if not self.has(label_studio.ANNOTATION, "annotator"):
            return self
        index = self.index(label_studio.ANNOTATION)

        def rows() -> Cells:
            return (
                (n, cells) for n, cells in self.rows() if cells[index:] and as_text(cells[index])
            )

        if count := sum(bool(cells) for _, cells in self.rows()) - sum(1 for _ in rows()):
            _log.warning(
                f"{self.path}: {count:,} task(s) have no annotation yet, and are left out."
            )
        return dataclasses.replace(self, rows=rows)

    def read(self, columns: Sequence[str], loose: Collection[str] = ()) -> list[Row]:
        """The same as text, with classes by name. Only `loose` columns may hold lists."""
        rows = []
        for row, cells in self.cells(columns):
            for column, cell in zip(columns, cells, strict=True):
                is_missing = cell is None and self.format == "json" and len(loose) < 2
                if is_missing or isinstance(cell, list | dict) and column not in loose:
                    raise row.error(
                        f"has no text or number for {column}. Correct or remove the line."
                    )
                text = as_text(self.named(column, cell)).strip()
                text = text.replace("\r\n", "\n") if self.format == "text" else text
                row.fields.append(Number(text) if isinstance(cell, float | Decimal) else text)
            rows.append(row)
        return rows

    def named(self, column: str, cell: Any) -> Any:
        if not (self.class_names and (names := self.class_names.get(plain(column)))):
            return cell
        if isinstance(cell, list):
            return [self.named(column, item) for item in cell]
        return names[cell] if cell in range(len(names)) else None


def check_computed(row: Row, cells: Iterable[Any]) -> None:
    if any(cell is UNCOMPUTED for cell in cells):
        raise row.error(
            "has a formula with no saved value. To compute it, open the file in a spreadsheet, "
            "and save it."
        )


def format_of(file: File) -> str:
    """By the contents. "text" may be any text but JSON."""
    with textfiles.reading(file), file.path.open("rb") as stream:
        start = stream.read(4)
    if start == _OLD_EXCEL:
        raise UserError(f"{file} is an .xls file, or has a password. Save it as .xlsx or CSV.")
    if start in (_PARQUET, _ZIP):
        return "parquet" if start == _PARQUET else "xlsx"
    head = textfiles.head(file.path).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    is_named = file.path.suffix.lower() in (".json", ".jsonl")
    return "json" if is_named or json_records.is_json(head.decode("latin-1")) else "text"


def open_table(file: File, is_header: Callable[[Table], object]) -> Table:
    """The header is the first row that `is_header` accepts, and the rows above it are a title.

    If there is none, the columns are numbered.
    """
    kind = format_of(file)
    if kind in ("xlsx", "parquet"):
        return _workbook(file, is_header) if kind == "xlsx" else _parquet(file.path)
    if kind == "json":
        return _json(file.path, file.encoding)
    return _text(file.path, file.encoding, is_header)


def _json(path: epath.Path, encoding: str) -> Table:
    """Its columns are the keys of all its objects."""

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, record in json_records.read_records(path, encoding):
            yield from ((line, each) for each in label_studio.as_rows(record))

    spellings: dict[str, int] = {}
    places: dict[str, int] = {}
    header: list[str] = []
    for _, record in records():
        for key in (key for key in record if key not in spellings):
            # "Text" in one line is "text" in another, unless a line has both.
            place = places.get(plain(key))
            if place is None or header[place] in record:
                places[plain(key)] = place = len(header)
                header.append(key)
            spellings[key] = place
        if len(header) > _MOST_COLUMNS:
            raise UserError(
                f"{path} has over {_MOST_COLUMNS:,} keys. Give its lines the same ones."
            )
    if not header:
        raise UserError(f"{path} is empty. Give a file with examples.")

    def rows() -> Cells:
        for line, record in records():
            cells: list[Any] = [None] * len(header)
            for key, value in record.items():
                cells[spellings[key]] = value
            yield line, cells

    return Table(path, "json", tuple(header), rows, ", ".join(header))


def _parquet(path: epath.Path) -> Table:
    from bert_jax.io.formats import parquet

    schema, rows = parquet.checked_schema(path), functools.partial(parquet.read_rows, path)
    names = {plain(column): names for column, names in parquet.class_names(schema).items()}
    start = ", ".join(schema.names)
    return Table(path, "parquet", tuple(schema.names), rows, start, class_names=names)


def _workbook(file: File, is_header: Callable[[Table], object]) -> Table:
    from bert_jax.io.formats import xlsx

    with xlsx.opened(file.path) as book:
        sheets = [s for s in book.worksheets if plain(s.title) == plain(file.sheet)]
        if file.sheet and not sheets:
            raise UserError(f"{file} has no sheet {file.sheet!r}. Name one of {book.sheetnames}.")
        heads = {
            s.title: list(itertools.islice(xlsx.rows_of(file.path, s), _HEADER_SEARCH_LINES))
            for s in sheets or [s for s in book.worksheets if s.sheet_state == "visible"]
        }

    def table(sheet: str) -> Table:
        def below(line: int, header: Sequence[str], **more: Any) -> Table:
            def rows() -> Cells:
                return itertools.islice(xlsx.read_rows(file.path, sheet), line, None)

            start = ", ".join(filled[0])
            return Table(
                file.path, "xlsx", tuple(header), rows, start, sheet=sheet, header_line=line, **more
            )

        head = [list(map(as_text, cells)) for _, cells in heads[sheet]]
        filled = list(filter(None, map(_trimmed, head)))
        headless = below(0, _numbers(max(map(len, filled))), has_header=False)
        return _with_header([(head, below)], is_header) or headless

    used = [
        name for name, head in heads.items() if any(as_text(c).strip() for _, r in head for c in r)
    ]
    if not (tables := {name: table(name) for name in used}):
        raise UserError(f"{file} is empty. Give a file with examples.")
    fitting = [name for name in used if tables[name].has_header] or used
    if len(fitting) > 1:
        raise UserError(f"{file} has the sheets {fitting}. Name one with data.sheet or --sheet.")
    if len(used) > 1:
        _log.info("%s: reading the sheet %s.", file, fitting[0])
    return tables[fitting[0]]


def _text(path: epath.Path, encoding: str, is_header: Callable[[Table], object]) -> Table:
    head = list(itertools.islice(textfiles.read_lines(path, encoding), _HEADER_SEARCH_LINES))
    if not (filled := [line for line in head if line.strip()]):
        raise UserError(f"{path} is empty. Give a file with examples.")

    def below(delimiter: str, line: int, header: Sequence[str], **more: Any) -> Table:
        if line and delimiter != "\t" and head[line - 1].count('"') % 2:  # A name with a line end.
            end = next((i for i in range(line, len(head)) if head[i].count('"') % 2), line - 1)
            header, line = first_fields("\n".join(head[line - 1 : end + 1]), delimiter), end + 1
        # R writes the rows' names, and no name above them.
        first = split[delimiter][line] if 0 < line < len(head) else []
        if len(first) == len(header) + 1 and head[line].startswith(f'"1"{delimiter}'):
            header = ["", *header]
        width = len(_trimmed(header))
        rows = Delimited(path, encoding, delimiter, line, width, len(header)).rows
        more |= {"delimiter": delimiter, "encoding": encoding, "header_line": line}
        return Table(path, "text", tuple(header), rows, filled[0], **more)

    delimiters = ",;\t|" if ".csv" in path.name.lower() else "\t,;|"
    split = {mark: [first_fields(line, mark) for line in head] for mark in delimiters}
    layouts = [(lines, functools.partial(below, mark)) for mark, lines in split.items()]
    if table := _with_header(layouts, is_header):
        return table

    def commonest_width(mark: str) -> tuple[int, int]:
        widths = filter(None, (len(_trimmed(fields)) for fields in split[mark]))
        return (collections.Counter(widths).most_common(1) or [(1, 0)])[0]

    widths = {mark: commonest_width(mark) for mark in delimiters}
    mark = max(widths, key=lambda mark: (widths[mark][0] > 1, widths[mark][1]))
    # The last field may be empty in most rows.
    most = min(len(fields) for fields in split[mark] if len(_trimmed(fields)) == widths[mark][0])
    width = max(len(_trimmed(fields)[:most]) for fields in split[mark])
    return below(mark, 0, _numbers(width), has_header=False)


def _with_header(
    layouts: Sequence[tuple[list[list[str]], Callable[..., Table]]],
    is_header: Callable[[Table], object],
) -> Table | None:
    """Each layout has the first rows, and makes the table that lies below one of them."""
    for i in range(len(layouts[0][0])):
        for head, below in sorted(layouts, key=lambda layout: len(layout[0][i]) < 2):
            above = list(filter(None, (len(_trimmed(fields)) for fields in head[:i])))
            table = below(i + 1, head[i], doubtful=len(_trimmed(head[i])) in above)
            if table.names and is_header(table):
                if table.doubtful and len(table.names) > 1:
                    raise UserError(
                        f"{table.path}, line {i + 1}: looks like the header, but a line above it "
                        "has as many cells, and may be a row. Remove those lines, or move the "
                        "header to the top."
                    )
                if above:
                    about = "%s: the header is line %d; the rest above is a title."
                    _log.warning(about, table.path, i + 1)
                return table
    return None


def _numbers(width: int) -> list[str]:
    return [str(i + 1) for i in range(width)]


def _trimmed(fields: Sequence[str]) -> Sequence[str]:
    end = len(fields)
    while end and not fields[end - 1].strip():
        end -= 1
    return fields[:end]
