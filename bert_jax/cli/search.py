"""Find each query's best passages, with an embedding model, BM25 or both, and rerank them."""

import argparse
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bert_jax import paths
from bert_jax.cli.common import search_flags
from bert_jax.errors import UserError
from bert_jax.io import output, table_writers
from bert_jax.io.datasets import beir
from bert_jax.io.datasets.documents import Document, Named, read_place

_RESULT = {
    "id": str,
    "score": float,
    "file": str,
    "line": int,
    "start": int,
    "end": int,
    "text": str,
}
_TREC = "trec", "run"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Answer:
    query: Document
    # Each has the fields of `_RESULT`.
    results: list[dict[str, Any]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    search_flags.add_arguments(parser)
    add = parser.add_argument
    add("documents", metavar="DOCUMENTS", help=search_flags.DOCUMENTS)
    add("queries", metavar="QUERIES", help="a table, a text on each line, or a BEIR folder")
    add("--query-text", default="", metavar="COLUMN", help="of the queries")
    add("--query-id", default="", metavar="COLUMN", help="of the queries")
    add("--top-k", type=int, default=10, metavar="N", help="default: %(default)s")
    about = "lets a document give several results; default: only its best passage"
    add("--all-passages", action="store_true", help=about)
    add("--hybrid", action="store_true", default=None, help="joins the model's scores with BM25's")
    add("--rerank", metavar="SOURCE", help="a cross-encoder")
    add("--candidates", type=int, metavar="N", help="the results to rerank; default: 100")
    add("--dimensions", type=int, metavar="N", help="uses only the first numbers of the vectors")
    add("--max-length", type=int, help="tokens to embed; default: as in the model's training")
    about = "a .jsonl, .json, .trec, .csv, .tsv, .parquet or .xlsx; default: standard output"
    add("--output", metavar="FILE", help=about)


def run(args: argparse.Namespace) -> None:
    from bert_jax.inference import search
    from bert_jax.inference.vectors import Corpus
    from bert_jax.scoring.bm25 import stemmer_of

    search_flags.check(args, args.rerank)
    stemmer_of(language := args.language or "en")
    if args.candidates is not None and not args.rerank:
        raise UserError("--candidates goes with --rerank. Name a cross-encoder, or remove it.")
    write = output.format_of(args.output, _WRITERS)
    if args.all_passages and write is _run_file:
        raise UserError("A TREC run ranks documents. Leave out --all-passages.")
    candidates = 100 if args.candidates is None else args.candidates
    depth = search.depth(args.top_k, candidates if args.rerank else None)
    (documents, length), queries = search_flags.read_documents(args), _read_queries(args)
    # The vector of an empty text may lie near that of any query.
    documents = [document for document in documents if document.with_title.strip()]
    asked = [query.text for query in queries]
    with (
        output.file(args.output) as stream,
        search_flags.cross_encoder(args.rerank, args.dtype) as reranker,
    ):
        with search_flags.embedder(args) as engine:
            sizes = search.passage_sizes(engine, length, args.max_length)
            corpus = Corpus(documents, [sizes] * len(documents))
            if engine:
                more = args.vectors, args.dimensions, args.max_length
                index = search.by_model(engine, asked, corpus, *more)
            else:
                index = search.by_bm25(language, asked, corpus)
        passages = index.passages
        if len(passages) > len(documents):
            _log.info(f"The {len(documents):,} document(s) make {len(passages):,} passages.")
        owners = np.arange(len(passages)) if args.all_passages else passages.owners
        if args.hybrid:
            both = index, search.by_bm25(language, asked, passages)
            hits = search.hybrid(both, len(asked), depth, owners)
        else:
            hits = search.best(index, len(asked), depth, owners)
        if reranker:
            hits = search.topped_up(hits, depth, owners)
            hits = search.reranked(reranker, asked, passages, hits, args.top_k)
        results = ([_result(passages, *hit) for hit in own] for own in hits)
        write(stream, map(_Answer, queries, results))
    if unanswered := sum(not own for own in hits):
        _log.warning(f"{unanswered:,} of the {len(hits):,} queries match no document.")


def _read_queries(args: argparse.Namespace) -> Sequence[Document]:
    named = Named(args.query_text, args.query_id)
    if named == Named() and beir.is_folder(path := paths.absolute(args.queries)):
        return beir.Folder(path, args.encoding).queries
    return read_place(args.queries, "query", named, args.encoding, "")


def _result(passages: Any, index: int, score: float) -> dict[str, Any]:
    document, (start, end) = passages.documents[passages.owners[index]], passages.spans[index]
    place = document.file, document.line or None, int(start), int(end)
    return dict(zip(_RESULT, (document.id, score, *place, passages.text(index)), strict=True))


def _nested(write: Any, stream: Any, answers: Iterator[_Answer]) -> None:
    def record(answer: _Answer) -> dict[str, Any]:
        rounded = (result | {"score": round(result["score"], 6)} for result in answer.results)
        results = [{k: v for k, v in result.items() if v is not None} for result in rounded]
        return {"id": answer.query.id, "query": answer.query.text, "results": results}

    write(stream, map(record, answers))


def _flat(write: Any, stream: Any, answers: Iterator[_Answer]) -> None:
    """A row for each result. A query that has none keeps a row."""
    rows = (
        [answer.query.id, answer.query.text, rank if result else None, *map(result.get, _RESULT)]
        for answer in answers
        for rank, result in enumerate(answer.results or [{}], 1)
    )
    write(stream, table_writers.NEW, {"query_id": str, "query": str, "rank": int} | _RESULT, rows)


def _run_file(stream: Any, answers: Iterator[_Answer]) -> None:
    from bert_jax.scoring.retrieval import run_lines

    for answer in answers:
        scores = {result["id"]: result["score"] for result in answer.results}
        stream.write(
            "".join(run_lines({answer.query.id: scores})).encode(errors="backslashreplace")
        )


_WRITERS: dict[str, Any] = {
    x: functools.partial(_flat, y) for x, y in table_writers.WRITERS.items()
}
_WRITERS |= {x: functools.partial(_nested, y) for x, y in table_writers.JSON_WRITERS.items()}
_WRITERS |= dict.fromkeys(_TREC, _run_file)
