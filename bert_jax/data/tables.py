"""Reads named columns from a table with a header, such as GLUE's TSV files."""

import csv
import re
from collections.abc import Sequence

from etils import epath

from bert_jax.errors import UserError
from bert_jax.textfiles import read_lines

_DELIMITERS = "\t,;|"
_HEADER_SEARCH_LINES = 50
# A field as a spreadsheet writes one that has a quotation mark in it.
_ESCAPED = re.compile(r'"[^"]*(""[^"]*)+"')

# A line number and the fields.
Row = tuple[int, list[str]]


def read_table(path: epath.Path, columns: Sequence[str]) -> list[Row]:
    """The named columns of every row. Empty rows are passed over; a ragged one is an error."""
    lines = list(read_lines(path))
    at, delimiter, header = _find_header(path, lines, columns)
    picks = [header.index(_plain(column)) for column in columns]
    named = max(i for i, name in enumerate(header) if name) + 1

    def fits(fields: list[str]) -> bool:
        return len(fields) >= named and not "".join(fields[len(header) :]).strip()

    rows = _filled([(n, line.split(delimiter)) for n, line in enumerate(lines[at + 1 :], at + 2)])
    # GLUE's quotation marks are bare text, and a CSV reader would join rows at them. A tab-
    # separated file is therefore read as quoted only if it shows signs of it and parses so.
    if (
        delimiter != "\t"
        or '"' in lines[at]
        or any(not fits(fields) or any(map(_ESCAPED.fullmatch, fields)) for _, fields in rows)
    ):
        try:
            quoted = _filled(_quoted_rows(path, lines, at + 1, delimiter))
            spans_rows = any("\t" in f and "\n" in f for _, fields in quoted for f in fields)
            if delimiter != "\t" or (all(fits(fields) for _, fields in quoted) and not spans_rows):
                rows = quoted
        except UserError:
            if delimiter != "\t":
                raise

    for number, fields in rows:
        if not fits(fields):
            raise UserError(
                f"{path}, line {number}: has {len(fields)} fields, and the header has {named}. "
                "Correct or remove the line."
            )
    if not rows:
        raise UserError(f"{path} has a header and no rows. Give a file with examples.")
    return [(number, [fields[i].strip() for i in picks]) for number, fields in rows]


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").strip().strip('"').lower().split())


def _filled(rows: list[Row]) -> list[Row]:
    return [(number, fields) for number, fields in rows if "".join(fields).strip()]


def _find_header(
    path: epath.Path, lines: Sequence[str], columns: Sequence[str]
) -> tuple[int, str, list[str]]:
    for at, line in enumerate(lines[:_HEADER_SEARCH_LINES]):
        for delimiter in _DELIMITERS:
            header = [_plain(name) for name in line.split(delimiter)]
            if all(_plain(column) in header for column in columns):
                if twice := [column for column in columns if header.count(_plain(column)) > 1]:
                    raise UserError(
                        f"{path}, line {at + 1}: two columns are named {twice[0]}. Rename one."
                    )
                return at, delimiter, header
    found = f"Line 1 is {lines[0][:100]!r}" if lines else "The file is empty"
    raise UserError(
        f"{path} has no header with the columns {', '.join(map(repr, columns))}. {found}. "
        "Check that the file belongs to this task, or add the header."
    )


def _quoted_rows(path: epath.Path, lines: Sequence[str], start: int, delimiter: str) -> list[Row]:
    reader = csv.reader(
        (f"{line}\n" for line in lines[start:]),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    rows, number = [], start + 1
    try:
        for fields in reader:
            rows.append((number, fields))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}. Correct its quotation marks.") from None
    return rows
