"""Reads documents, queries and relevance judgements: a BEIR folder, or files like its own."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence

from etils import epath

from bert_jax import paths, textfiles
from bert_jax.errors import UserError
from bert_jax.io.columns import TEXTS
from bert_jax.io.rows import Row
from bert_jax.io.tables import File, Table, format_of, open_table

_IDS = ("_id", "docid", "document_id", "corpus-id", "qid", "query-id", "pid")
# The names of the column of texts, the surest first.
_TEXTS = {
    "query": ("query", "question", "anchor", *TEXTS),
    "document": (
        *("text", "contents", "passage", "document", "context", "paragraph", "positive", "answer"),
        *TEXTS,
    ),
}
_QRELS = (
    ("query-id", "qid", "query"),
    ("corpus-id", "doc-id", "document-id", "pid", "docno"),
    ("score", "relevance", "rel", "label"),
)

_log = logging.getLogger(__name__)

# By id, in the order of the file.
Texts = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Qrels:
    """One split of a search task."""

    documents: Texts
    queries: Texts
    # For each query, the relevance of some documents. Above 0 is relevant.
    judgements: Mapping[str, Mapping[str, int]]
    # As in `Pairs`.
    symmetric: bool = False

    def where(self, keeps_query: Callable[[str], bool]) -> "Qrels":
        queries = {name: text for name, text in self.queries.items() if keeps_query(text)}
        return Qrels(self.documents, queries, {name: self.judgements[name] for name in queries})


def column_of(table: Table, names: Sequence[str]) -> str:
    return next((name for name in names if table.has(name)), "")


def read_texts(file: File, what: str) -> Texts:
    """A table with a text, and perhaps an id and a title. Any other file has a text on each line.

    Without ids, a text has the number of its line.
    """
    if format_of(file) == "text" and not textfiles.is_named_as_table(file.path.name):
        lines = enumerate(textfiles.read_lines(file.path, file.encoding), 1)
        if found := {str(number): line.strip() for number, line in lines if line.strip()}:
            return found
        raise UserError(f"{file} is empty. Give a {what} on each line.")
    names = _TEXTS[what]
    table = open_table(file, lambda table: column_of(table, names))
    if not (text := column_of(table, names)):
        raise table.lacks("a column named text", f"Give that name to the column of the {what}.")
    if text != "text":
        _log.info("%s: each %s is read from the column %s.", file, what, text)
    own = [name for name in _IDS if name.startswith("q") == (what == "query")]
    key = column_of(table, ["_id", *own])
    title = ["title"] if what == "document" and table.has("title") else []
    columns = [key, *title, text] if key else [*title, text]
    texts: Texts = {}
    lines_of: dict[str, int] = {}
    for row in table.read(columns, loose=columns if title else ()):
        if not (name := row.fields.pop(0) if key else str(row.line)):
            raise row.error(f"the {what} has no id. Give it one.")
        if name in texts:
            raise row.error(
                f"the {what} id {name!r} is repeated from line {lines_of[name]}. Give each its own."
            )
        texts[name], lines_of[name] = " ".join(row.fields).strip(), row.line
    if empty := [name for name, own_text in texts.items() if not own_text]:
        _log.warning(
            f"{file}, line {lines_of[empty[0]]}: the {what} {empty[0]!r} is empty, and is searched "
            f"as it is. There are {len(empty):,} such."
        )
    return texts


class Folder:
    """`corpus.jsonl`, `queries.jsonl` and `qrels/SPLIT.tsv`, or other tables of those names."""

    def __init__(self, path: epath.Path, encoding: str = "") -> None:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. A BEIR folder has corpus, queries and qrels.")
        self.path, self._encoding = path, encoding

    def file(self, stem: str) -> File:
        found = paths.matching(self.path, f"{stem}.*")
        if len(found) != 1:
            has = f"several files named {stem}" if found else f"no {stem}.jsonl or {stem}.tsv"
            raise UserError(f"{self.path} has {has}. A BEIR folder has one.")
        return File(found[0], self._encoding)

    @functools.cached_property
    def splits(self) -> list[str]:
        files = paths.matching(self.path, "qrels/*.*")
        return sorted({file.name.partition(".")[0] for file in files})

    @functools.cached_property
    def documents(self) -> Texts:
        return read_texts(self.file("corpus"), "document")

    @functools.cached_property
    def _queries(self) -> Texts:
        queries = read_texts(file := self.file("queries"), "query")
        qrels = {row.fields[0] for rows in self._qrels.values() for row in rows}
        if idle := [name for name in queries if name not in qrels]:
            _log.warning(
                f"{file}: the query {idle[0]!r} has no judgement in qrels, and so is not used. "
                f"There are {len(idle):,} such."
            )
        return queries

    @functools.cached_property
    def _qrels(self) -> dict[str, list[Row]]:
        return {split: _read_qrels(self.file(f"qrels/{split}")) for split in self.splits}

    def split(self, name: str) -> Qrels:
        file, judgements = self.file(f"qrels/{name}"), dict[str, dict[str, int]]()
        for row in self._qrels[name]:
            query, document, score = row.fields
            for what, key, known in (
                ("query", query, self._queries),
                ("document", document, self.documents),
            ):
                if key not in known:
                    raise row.error(
                        f"the {what} id {key!r} is unknown. Correct or remove the line."
                    )
            relevance = _number(score)
            if not relevance.is_integer():
                raise row.error(f"the relevance {score!r} is not a whole number. Correct the line.")
            if judgements.setdefault(query, {}).setdefault(document, int(relevance)) != relevance:
                raise row.error(
                    f"the ids {query!r} and {document!r} are repeated with another relevance. "
                    "Keep one of the lines."
                )
        if lost := [query for query, own in judgements.items() if max(own.values()) < 1]:
            _log.warning(
                f"{file}: the query {lost[0]!r} has no relevant document, so it scores 0 and "
                f"teaches nothing. There are {len(lost):,} such."
            )
        return Qrels(self.documents, {q: self._queries[q] for q in judgements}, judgements)


def _read_qrels(file: File) -> list[Row]:
    """With BEIR's header, or without one in its order or in TREC's."""
    table = open_table(file, lambda table: all(column_of(table, names) for names in _QRELS))
    if table.has_header:
        return table.read([column_of(table, names) for names in _QRELS])
    rows = table.read(table.header)
    for row in rows:
        fields = row.fields if len(row.fields) > 1 else row.fields[0].split()
        if len(fields) not in (3, 4) or math.isnan(_number(fields[-1])):
            raise table.lacks("query-id, corpus-id and score", "Give its columns those names.")
        row.fields[:] = fields[0], *fields[-2:]
    return rows


def read_run(file: File) -> list[Row]:
    """The query, the document and the score of each line of a TREC run file."""
    rows = []
    for number, line in enumerate(textfiles.read_lines(file.path, file.encoding), 1):
        if fields := line.split():
            rows.append(Row(str(file), number, fields[::2]))
            if len(fields) != 6 or not math.isfinite(_number(fields[4])):
                raise rows[-1].error("is not QUERY Q0 DOCUMENT RANK SCORE TAG. Correct the line.")
    return rows


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
