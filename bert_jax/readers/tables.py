"""Reads columns from a TSV, CSV or JSON Lines file, a row at a time."""

import collections
import csv
import dataclasses
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator, Sequence

from etils import epath

from bert_jax.errors import UserError
from bert_jax.runtime import process
from bert_jax.textfiles import MAX_LINE_CHARACTERS, read_lines

_HEADER_SEARCH_LINES = 50
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, slots=True)
class Row:
    # The file, or the name of a data set, and the line in it.
    origin: str
    line: int
    fields: list[str]

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.origin}, line {self.line}: {problem}")


def plain(name: str) -> str:
    """A column's name without its letter case, spacing and quotation marks."""
    return re.sub(r"[\s_\"-]", "", name).lower()


@dataclasses.dataclass(frozen=True)
class Table:
    path: epath.Path
    # Empty for JSON Lines.
    delimiter: str
    # The `plain` names. Without a header the columns are "1", "2" and so on.
    names: tuple[str, ...]
    # The line of the header, or 0.
    header_line: int
    first_line: str
    # Whether a line above the header is as wide as it, so that the header may be a row of data.
    doubtful: bool = False
    # How many columns after the last named one have an empty name.
    unnamed: int = 0

    def has(self, *columns: str) -> bool:
        return all(plain(column) in self.names for column in columns)

    def lacks(self, wanted: str, remedy: str) -> UserError:
        """The error for a file without the columns that its reader needs."""
        start = self.first_line[:200]
        return UserError(f"{self.path} has no header with {wanted}. It starts {start!r}. {remedy}")

    def read(self, columns: Sequence[str]) -> list[Row]:
        """Those columns of every row. Empty rows are passed over; a ragged one is an error."""
        if twice := [column for column in columns if self.names.count(plain(column)) > 1]:
            raise UserError(f"{self.path} has two columns named {twice[0]}. Rename one.")
        if not self.delimiter:
            rows = [self._pick(row, record, columns) for row, record in _json_records(self.path)]
        else:
            picks = [self.names.index(plain(column)) for column in columns]
            rows = []
            for row in self._quoted_rows() if self._is_quoted() else self._bare_rows():
                if not self._fits(row):
                    raise row.error(
                        f"has {len(row.fields)} fields, where {len(self.names)} are expected. "
                        "Correct or remove the line."
                    )
                rows.append(Row(row.origin, row.line, [row.fields[i].strip() for i in picks]))
        if not rows:
            raise UserError(f"{self.path} has a header and no rows. Give a file with examples.")
        return rows

    def _pick(self, row: Row, record: dict[str, object], columns: Sequence[str]) -> Row:
        for column in map(plain, columns):
            value = record.get(column)
            if value is None or isinstance(value, dict | list):
                raise row.error(f"has no text or number for {column}. Correct or remove the line.")
            row.fields.append(value.strip() if isinstance(value, str) else json.dumps(value))
            following = re.sub(r"\d+$", lambda index: str(int(index[0]) + 1), column)
            if following in record and following not in self.names:
                raise row.error(f"has {following}, and the first line has not. Make them alike.")
        return row

    def _fits(self, row: Row) -> bool:
        width = len(self.names)
        return len(row.fields) >= width and not "".join(row.fields[width + self.unnamed :]).strip()

    def _is_quoted(self) -> bool:
        """GLUE's quotation marks are bare text, and a CSV reader would join rows at them.

        So a tab-separated file counts as quoted only if all of it reads that way.
        """
        if self.delimiter != "\t":
            return True
        ragged = bare = wrapped = False
        for row in self._bare_rows():
            ragged |= not self._fits(row)
            for field in row.fields:
                if '"' in field:
                    whole = bool(_QUOTED.fullmatch(field))
                    wrapped, bare = wrapped or whole, bare or not whole
        if not ragged and not (bare and len(self.names) == 1):
            return wrapped and not bare
        try:  # Quoted fields may hold line ends. One that holds tabs too has swallowed a row.
            return all(
                self._fits(row) and not any("\t" in f and "\n" in f for f in row.fields)
                for row in self._quoted_rows()
            )
        except UserError:
            return False

    def _bare_rows(self) -> Iterator[Row]:
        origin = str(self.path)
        for number, line in enumerate(read_lines(self.path), 1):
            if number > self.header_line and line.strip():
                yield Row(origin, number, line.split(self.delimiter))

    def _quoted_rows(self) -> Iterator[Row]:
        process.allow_long_csv_fields(MAX_LINE_CHARACTERS)
        lines = (
            f"{line}\n" for line in itertools.islice(read_lines(self.path), self.header_line, None)
        )
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        origin, number = str(self.path), self.header_line + 1
        try:
            for fields in reader:
                if "".join(fields).strip():
                    yield Row(origin, number, fields)
                number = self.header_line + reader.line_num + 1
        except csv.Error as error:
            raise Row(origin, number, []).error(f"{error}. Correct its quotation marks.") from None


def open_table(path: epath.Path, is_header: Callable[[Table], object]) -> Table:
    """Finds the separator and the header, which is the first line that `is_header` accepts.

    Lines above it are a title. If there is none, the columns are numbered.
    """
    head = list(itertools.islice(read_lines(path), _HEADER_SEARCH_LINES))
    filled = [line for line in head if line.strip()]
    if not filled:
        raise UserError(f"{path} is empty. Give a file with examples.")
    if re.match(r'\s*\{\s*"', filled[0]):
        return Table(path, "", tuple(next(_json_records(path))[1]), 0, filled[0])
    if re.match(r"\s*\[\s*\{", "".join(filled[:2])):
        raise UserError(f"{path} is one JSON array. Write JSON Lines: one object on each line.")

    delimiters = ",;\t|" if ".csv" in path.name.lower() else "\t,;|"
    for number, line in enumerate(head, 1):
        for delimiter in sorted(delimiters, key=lambda mark: mark not in line):
            names = tuple(map(plain, _fields(line, delimiter)))
            above = [len(_fields(x, delimiter)) for x in head[: number - 1] if x.strip()]
            unnamed = len(line.rstrip(" ")) - len(line.rstrip(" ").rstrip(delimiter))
            table = Table(path, delimiter, names, number, filled[0], len(names) in above, unnamed)
            if is_header(table):
                if above:
                    _log.warning(
                        "%s: the header is line %d; the rest above is a title.", path, number
                    )
                return table

    def commonest_width(delimiter: str) -> tuple[int, int]:
        return collections.Counter(len(_fields(x, delimiter)) for x in filled).most_common(1)[0]

    widths = {delimiter: commonest_width(delimiter) for delimiter in delimiters}
    delimiter = max(widths, key=lambda mark: (widths[mark][0] > 1, widths[mark][1]))
    numbers = tuple(str(i + 1) for i in range(widths[delimiter][0]))
    return Table(path, delimiter, numbers, 0, filled[0])


def _fields(line: str, delimiter: str) -> list[str]:
    """One line's fields, without the empty ones that a spreadsheet leaves at its end."""
    if delimiter == "\t":
        fields = line.split("\t")
    else:
        fields = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
    while fields and not fields[-1].strip():
        fields.pop()
    return fields


def _json_records(path: epath.Path) -> Iterator[tuple[Row, dict[str, object]]]:
    """A list under "choices" becomes the columns "choices0", "choices1" and so on."""
    origin = str(path)
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        row = Row(origin, number, [])
        record: dict[str, object] = {}
        try:
            for key, value in json.loads(line).items():
                items = enumerate(value) if isinstance(value, list) else [("", value)]
                record |= {f"{plain(key)}{suffix}": item for suffix, item in items}
        except (ValueError, AttributeError, RecursionError):
            raise row.error("is not a JSON object. Write one object on each line.") from None
        yield row, record
