"""The rows of a CSV or TSV file, in whichever way it quotes its fields."""

import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterator

from etils import epath

from bert_jax.errors import UserError
from bert_jax.io.rows import Cells, Row
from bert_jax.runtime import process
from bert_jax.textfiles import MAX_LINE_CHARACTERS, read_lines

_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
_SPACE_AND_QUOTE = re.compile(' +".*" *', re.DOTALL)


def first_fields(line: str, delimiter: str) -> list[str]:
    """One line's fields, for finding the header."""
    if delimiter == "\t":
        return [f[1:-1] if _QUOTED.fullmatch(f) else f for f in line.split("\t")]
    lines = io.StringIO(line[:100_000])
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])


@dataclasses.dataclass(frozen=True)
class Delimited:
    path: epath.Path
    encoding: str
    delimiter: str
    # The lines above the first row.
    skipped: int
    # A row has at least `width` fields, and nothing in those past `full_width`.
    width: int
    full_width: int

    def rows(self) -> Cells:
        """A blank line has no cells. A ragged row is an error."""
        for line, fields in self._rows(*self._dialect()):
            if not self._fits(fields):
                raise Row(str(self.path), line, []).error(
                    f"has {len(fields)} fields, where {self.width} are expected. Correct or "
                    "remove the line."
                )
            yield line, fields

    def _fits(self, fields: list[str]) -> bool:
        if len(fields) < self.width:
            return not "".join(fields).strip()
        return not "".join(fields[self.full_width :]).strip()

    def _dialect(self) -> tuple[str, bool]:
        """Its quoting, and whether a quotation mark is escaped by a backslash, as R writes it."""
        tabs = self.delimiter == "\t"
        for escaped in False, True:
            if tabs and (quoting := self._by_its_marks(escaped)):
                return quoting, escaped
            if self._reads_as("quoted", escaped):
                return "quoted", escaped
            if self._reads_as("spaced", escaped):
                return "spaced", escaped
        return "bare" if tabs else "spaced", False

    def _by_its_marks(self, escaped: bool) -> str:
        """GLUE's quotation marks are bare text, and a CSV reader would join rows at them.

        So a tab-separated file counts as quoted only if all of it reads that way.
        """
        bare = wrapped = False
        for _, fields in self._rows("bare", escaped):
            if not self._fits(fields):
                return ""
            for field in (field for field in fields if '"' in field):
                whole = bool(_QUOTED.fullmatch(field))
                wrapped, bare = wrapped or whole, bare or not whole
        if bare and (self.width == 1 or not escaped and self._by_its_marks(True) == "quoted"):
            return ""
        return "quoted" if wrapped and not bare else "bare"

    def _reads_as(self, quoting: str, escaped: bool) -> bool:
        def is_misread(field: str) -> bool:
            # A field that holds both line ends and tabs has swallowed a row.
            swallowed = self.delimiter == "\t" and "\t" in field and "\n" in field
            return swallowed or quoting == "quoted" and bool(_SPACE_AND_QUOTE.fullmatch(field))

        try:
            rows = (fields for _, fields in self._rows(quoting, escaped))
            return all(self._fits(fields) and not any(map(is_misread, fields)) for fields in rows)
        except UserError:
            return False

    def _rows(self, quoting: str, escaped: bool) -> Iterator[tuple[int, list[str]]]:
        lines = read_lines(self.path, self.encoding, keep_cr=quoting != "bare")
        lines = itertools.islice(lines, self.skipped, None)
        ended = (f"{line}\n".replace('\\"', '""') if escaped else f"{line}\n" for line in lines)
        number = self.skipped + 1
        if quoting == "bare":
            yield from enumerate((x[:-1].split("\t") if x[:-1] else [] for x in ended), number)
            return
        process.allow_long_csv_fields(MAX_LINE_CHARACTERS)
        reader = csv.reader(
            ended, delimiter=self.delimiter, skipinitialspace=quoting == "spaced", strict=True
        )
        try:
            for fields in reader:
                yield number, fields
                number = self.skipped + reader.line_num + 1
        except csv.Error as error:
            row = Row(str(self.path), number, [])
            raise row.error(f"{error}. Correct its quotation marks.") from None
