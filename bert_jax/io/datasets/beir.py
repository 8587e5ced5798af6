"""Reads a search task in the layout of BEIR or MS MARCO, and TREC's judgements and runs."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence

from etils import epath

from bert_jax import paths, textfiles
from bert_jax.errors import UserError
from bert_jax.io.datasets.documents import Document, Named, as_id, read_file, texts_by_id
from bert_jax.io.rows import Row
from bert_jax.io.tables import File, Table, open_table

_QUERY_IDS = ("query-id", "qid", "query", "topic")
# PyTerrier has a docid too, which is the place in its own index.
_DOCUMENT_IDS = ("corpus-id", "docno", "doc-id", "document-id", "pid")
_QRELS = (_QUERY_IDS, _DOCUMENT_IDS, ("score", "relevance", "rel", "label"))
_WITH_IDS = Named(needs_ids=True)

_log = logging.getLogger(__name__)

# By id, in the order of the file.
Texts = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Qrels:
    """One split of a search task."""

    documents: Texts
    queries: Texts
    # For each query, the relevance of some documents. Above 0 is relevant. They may name
    # documents that are missing.
    judgements: Mapping[str, Mapping[str, int]]
    # As in `Pairs`.
    symmetric: bool = False

    def where(self, keeps_query: Callable[[str], bool]) -> "Qrels":
        queries = {name: text for name, text in self.queries.items() if keeps_query(text)}
        return Qrels(self.documents, queries, {name: self.judgements[name] for name in queries})


def is_folder(path: epath.Path) -> bool:
    """Whether it has documents under one of the usual names, and judgements or queries."""
    has_others = any(paths.matching(path, pattern) for pattern in ("qrels*", "queries*"))
    return has_others and bool(_corpus_files(path))


def _corpus_files(path: epath.Path) -> list[epath.Path]:
    return [*paths.matching(path, "corpus.*"), *paths.matching(path, "collection.*")]


class Folder:
    """`corpus.jsonl`, `queries.jsonl` and `qrels/SPLIT.tsv`, or other tables of those names.

    MS MARCO has `collection.tsv`, `queries.SPLIT.tsv` and `qrels.SPLIT.tsv`.
    """

    def __init__(self, path: epath.Path, encoding: str = "") -> None:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder. A BEIR folder has corpus, queries and qrels.")
        self.path, self._encoding = path, encoding

    def _one(self, files: Sequence[epath.Path], what: str) -> File:
        if len(files) != 1:
            names = ", ".join(file.name for file in files)
            has = f"several files for {what} ({names})" if files else f"no {what}"
            raise UserError(f"{self.path} has {has}. A BEIR folder has one.")
        return File(files[0], self._encoding)

    @functools.cached_property
    def _qrels_files(self) -> dict[str, list[epath.Path]]:
        by_split = collections.defaultdict(list)
        for pattern in "qrels/*.*", "qrels.*.*":
            for file in paths.matching(self.path, pattern):
                by_split[file.name.removeprefix("qrels.").partition(".")[0]].append(file)
        return dict(by_split)

    @property
    def splits(self) -> list[str]:
        return sorted(self._qrels_files)

    @functools.cached_property
    def documents(self) -> list[Document]:
        file = self._one(_corpus_files(self.path), "corpus.jsonl")
        return read_file(file, "document", _WITH_IDS)

    @functools.cached_property
    def queries(self) -> list[Document]:
        """Of all splits. MS MARCO repeats some in a smaller file."""
        by_id: dict[str, Document] = {}
        for path in paths.matching(self.path, "queries.*") or [self._one([], "queries.jsonl").path]:
            for query in read_file(File(path, self._encoding), "query", _WITH_IDS):
                if (first := by_id.setdefault(query.id, query)).text != query.text:
                    raise Row(query.file, query.line, []).error(
                        f"the query id {query.id!r} has another text in {first.file}. Keep one."
                    )
        return list(by_id.values())

    @functools.cached_property
    def _texts(self) -> tuple[Texts, Texts]:
        """Of the queries and of the documents."""
        files = (File(path, self._encoding) for own in self._qrels_files.values() for path in own)
        judged = {row.fields[0] for file in files for row in _read_qrels(file)}
        if idle := [query for query in self.queries if query.id not in judged]:
            _log.warning(
                f"{idle[0].file}: the query {idle[0].id!r} has no judgement in qrels, and so is "
                f"not used. There are {len(idle):,} such."
            )
        return texts_by_id(self.queries), texts_by_id(self.documents)

    def split(self, name: str) -> Qrels:
        """As in trec_eval, a missing query is not scored, and a missing document is never found."""
        file = self._one(self._qrels_files.get(name, []), f"qrels/{name}.tsv")
        (queries, documents), rows = self._texts, _read_qrels(file)
        _report_unknown(rows, 0, queries, "query", "is not scored")
        _report_unknown(rows, 1, documents, "document", "counts as not found")
        judgements: dict[str, dict[str, int]] = {}
        for row in (row for row in rows if row.fields[0] in queries):
            query, document, score = row.fields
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
        return Qrels(documents, {query: queries[query] for query in judgements}, judgements)


def _report_unknown(rows: Sequence[Row], field: int, known: Texts, what: str, fate: str) -> None:
    if not (unknown := [row for row in rows if row.fields[field] not in known]):
        return
    first = unknown[0]
    problem = f"the {what} id {first.fields[field]!r} is unknown"
    if len(unknown) == len(rows):
        raise first.error(f"{problem}, as are all the others. Ids look like {next(iter(known))!r}.")
    _log.warning(f"{first.error(problem)}, and {fate}. There are {len(unknown):,} such lines.")


def _read_qrels(file: File) -> list[Row]:
    """With a header, or without one in BEIR's order or in TREC's."""
    table = open_table(file, lambda table: all(map(table.find, _QRELS)))
    if table.has_header:
        return _with_ids(table, list(map(table.find, _QRELS)))
    rows = table.read(table.header)
    for row in rows:
        fields = row.fields if len(row.fields) > 1 else row.fields[0].split()
        if len(fields) not in (3, 4) or math.isnan(_number(fields[-1])):
            raise table.lacks("query-id, corpus-id and score", "Give its columns those names.")
        row.fields[:] = fields[0], *fields[-2:]
    return rows


def _with_ids(table: Table, columns: Sequence[str]) -> list[Row]:
    rows = []
    for row, cells in table.cells(columns):
        row.fields.extend(map(as_id, cells))
        if not all(row.fields):
            raise row.error(f"has no {columns[row.fields.index('')]}. Correct or remove the line.")
        rows.append(row)
    return rows


def read_run(file: File) -> list[Row]:
    """The query, the document and the score of each line of a ranking.

    It is TREC's, MS MARCO's with a rank for a score, or a table such as PyTerrier's.
    """
    names = _QUERY_IDS, _DOCUMENT_IDS, ("score", "rank")
    if (table := open_table(file, lambda table: all(map(table.find, names)))).has_header:
        rows, is_rank = _with_ids(table, list(map(table.find, names))), not table.has("score")
    else:
        lines = enumerate(textfiles.read_lines(file.path, file.encoding), 1)
        rows = [Row(str(file), number, line.split()) for number, line in lines if line.strip()]
        is_rank = all(len(row.fields) == 3 and row.fields[2].isdecimal() for row in rows)
        for row in () if is_rank else rows:
            row.fields[:] = row.fields[::2] if len(row.fields) == 6 else [""] * 3
    for row in rows:
        if not math.isfinite(score := _number(row.fields[2])):
            raise row.error("is not QUERY Q0 DOCUMENT RANK SCORE TAG. Correct the line.")
        row.fields[2] = str(-score if is_rank else score)
    return rows


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
