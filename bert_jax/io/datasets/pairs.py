"""Reads the tables that search models learn from. Their columns say what kind each is."""

import dataclasses
import hashlib
import logging
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bert_jax import textfiles
from bert_jax.errors import UserError
from bert_jax.io import numbers
from bert_jax.io.columns import PAIRS, TEXTS
from bert_jax.io.datasets.beir import Qrels, column_of
from bert_jax.io.rows import Row, as_list, as_text
from bert_jax.io.tables import File, Table, format_of, open_table

MOST_NEGATIVES = 1024

_QUERIES = ("query", "question", "anchor")
_POSITIVES = ("positive", "pos", "positives")
_DOCUMENTS = ("passage", "document", "context", "paragraph", "answer", "text", "sentence")
_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?\d*")
_SCORES = ("score", "scores", "label", "labels", "similarity", "relevance")
_KINDS = (
    "query and positive, with any negative columns; those and a list of scores; two texts, such "
    "as sentence1 and sentence2, and a score; or one column named text"
)

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Pairs:
    # "positives": a query, a positive and any negatives. "teacher": the same, with a score for each
    # document. "scored": two texts and a score. "single": one text.
    kind: str
    rows: list[Row]
    # For each row, those scores.
    scores: list[list[float]]
    # Whether the texts are all of one sort, and so all take the prompt of a query.
    symmetric: bool = False

    def positives(self) -> dict[str, dict[str, int]]:
        """The relevance of the texts of documents, for the text of each query."""
        found: dict[str, dict[str, int]] = {}
        for row, scores in (
            () if self.kind == "single" else zip(self.rows, self.scores, strict=True)
        ):
            relevance = math.ceil(scores[0]) if self.kind == "scored" else 1
            found.setdefault(row.fields[0], {})[row.fields[1]] = relevance
        return found

    def where(self, keeps_query: Callable[[str], bool]) -> "Pairs":
        kept = [i for i, row in enumerate(self.rows) if keeps_query(row.fields[0])]
        rows, scores = [self.rows[i] for i in kept], [self.scores[i] for i in kept]
        return dataclasses.replace(self, rows=rows, scores=scores)

    def qrels(self, *others: "Pairs") -> Qrels:
        """As a search among its documents and those of the others."""
        texts = (text for own in (self, *others) for row in own.rows for text in row.fields[1:])
        positives = self.positives()
        return Qrels(
            {_id(text): text for text in dict.fromkeys(texts)},
            {_id(query): query for query in positives},
            {
                _id(q): {_id(text): gain for text, gain in own.items()}
                for q, own in positives.items()
            },
            self.symmetric,
        )


def _id(text: str) -> str:
    """A digest, so that a run file means the same beside any table."""
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=8).hexdigest()


def pairs_of(qrels: Qrels, negatives: Mapping[str, Sequence[str]]) -> Pairs:
    """An example for each relevant document. `negatives` has texts for the ids of queries."""
    rows = [
        Row("qrels", 0, [qrels.queries[query], qrels.documents[name], *negatives.get(query, ())])
        for query, own in qrels.judgements.items()
        for name, gain in own.items()
        if gain > 0
    ]
    if not rows:
        raise UserError("No query has a relevant document. Give some a relevance above 0.")
    return Pairs("positives", rows, [[] for _ in rows])


def read_pairs(files: Sequence[File]) -> Pairs:
    first, *rest = map(_read, files)
    for file, other in zip(files[1:], rest, strict=True):
        if other.kind != first.kind:
            raise UserError(f"{file} has another kind of columns than {files[0]}. Give one kind.")
        first.rows.extend(other.rows)
        first.scores.extend(other.scores)
    return first


def _two_texts(table: Table) -> tuple[str, ...]:
    if (query := column_of(table, _QUERIES)) and (
        other := column_of(table, _POSITIVES + _DOCUMENTS)
    ):
        return query, other
    return next((pair for pair in PAIRS if table.has(*pair)), ())


def _read(file: File) -> Pairs:
    if format_of(file) == "text" and file.path.suffix.lower() == ".txt":
        lines = enumerate(textfiles.read_lines(file.path, file.encoding), 1)
        rows = [Row(str(file), number, [line.strip()]) for number, line in lines if line.strip()]
        if rows and not all("\t" in row.fields[0] for row in rows):
            return Pairs("single", rows, [[] for _ in rows], symmetric=True)
    table = open_table(file, _two_texts)
    if not (texts := _two_texts(table)):
        table = open_table(file, lambda table: column_of(table, TEXTS))
        return _single(table) if column_of(table, TEXTS) else _headless(table)
    negatives = [name for name in table.names if _NEGATIVE.fullmatch(name)]
    score, symmetric = column_of(table, _SCORES), texts[0] not in _QUERIES
    columns = [*texts, *negatives, score] if score else [*texts, *negatives]
    if idle := [name for name in table.header if name and not _is_among(table, name, columns)]:
        _log.info("%s: these columns are not used: %s.", file, ", ".join(idle))
    if score and not negatives:
        return _scored(table, columns, symmetric)
    rows, scores = [], []
    for row, cells in table.cells(columns):
        query, wrong = as_text(cells[0]).strip(), _items(cells[2 : 2 + len(negatives)], negatives)
        if len(wrong) > MOST_NEGATIVES:
            raise row.error(f"has over {MOST_NEGATIVES:,} negatives. Keep the hardest.")
        # A list of positives makes an example of each.
        for positive in _items(cells[1:2], texts[1:]) or [""]:
            rows.append(_checked(Row(row.origin, row.line, [query, positive, *wrong])))
            scores.append(_teacher_scores(rows[-1], cells[-1]) if score else [])
    return Pairs("teacher" if score else "positives", rows, scores, symmetric)


def _is_among(table: Table, name: str, columns: Sequence[str]) -> bool:
    return table.index(name) in map(table.index, columns)


def _items(cells: Sequence[Any], names: Sequence[str]) -> list[str]:
    """The texts of some cells. In a file of text, only a plural or `neg` may spell a list."""
    found: list[Any] = []
    for cell, name in zip(cells, names, strict=True):
        if isinstance(cell, str) and name.endswith(("s", "neg")):
            cell = cell if (listed := as_list(cell.strip())) is None else listed
        found += cell if isinstance(cell, list) else [cell]
    return [text for item in found if (text := as_text(item).strip().replace("\r\n", "\n"))]


def _checked(row: Row, texts: int = 2) -> Row:
    for text, what in zip(row.fields[:texts], ("first text or query", "document"), strict=False):
        if not text:
            raise row.error(f"the {what} is empty. Correct or remove the line.")
    return row


def _teacher_scores(row: Row, cell: Any) -> list[float]:
    listed = as_list(as_text(cell).strip()) or []
    scores = [numbers.loose_value(x) for each in listed for x in as_text(each).split()]
    if len(scores) != len(row.fields) - 1 or not all(map(math.isfinite, scores)):
        raise row.error(
            f"has {len(row.fields) - 1} documents, and its score is {as_text(cell)!r:.60}. Give a "
            "list with a number for the positive and for each negative, or remove that column."
        )
    return scores


def _scored(table: Table, columns: Sequence[str], symmetric: bool) -> Pairs:
    rows = [_checked(row) for row in table.read(columns)]
    for row in rows:
        row.fields[-1] = {"true": "1", "false": "0"}.get(row.fields[-1].lower(), row.fields[-1])
        if math.isnan(numbers.loose_value(row.fields[-1])):
            raise row.error(
                f"the score {row.fields[-1]!r:.40} is not a number, so the columns fit no loss. "
                "Give a number, or for classes use the classify config."
            )
    shown = numbers.decimal_mark(rows, usual="," if table.delimiter == ";" else ".")
    scores = [[value] for value in numbers.numbers(rows, shown).tolist()]
    for row in rows:
        row.fields.pop()
    return Pairs("scored", rows, scores, symmetric)


def _single(table: Table) -> Pairs:
    text = column_of(table, TEXTS)
    if any(not _is_among(table, n, [text]) and n not in ("", "id") for n in table.names):
        raise _fits_no_loss(table)
    rows = [_checked(row, 1) for row in table.read([text])]
    return Pairs("single", rows, [[] for _ in rows], symmetric=True)


def _headless(table: Table) -> Pairs:
    """Two texts and a number, as STS-B is often saved."""
    if len(table.header) != 3 or table.format in ("json", "parquet"):
        raise _fits_no_loss(table)
    if math.isnan(numbers.loose_value(as_text(next(table.cells(table.header))[1][-1]))):
        raise _fits_no_loss(table)
    return _scored(table, table.header, symmetric=True)


def _fits_no_loss(table: Table) -> UserError:
    return UserError(
        f"{table.path} has columns that fit no loss. It starts {table.first_line[:200]!r}. "
        f"Give it {_KINDS}."
    )
