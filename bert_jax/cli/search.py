"""Find each query's best documents, with an embedding model or BM25, and perhaps rerank them."""

import argparse
import contextlib
import json
from typing import Any

from bert_jax import paths
from bert_jax.cli.common import streaming
from bert_jax.errors import UserError
from bert_jax.io import output
from bert_jax.io.datasets import beir
from bert_jax.io.tables import File

BM25 = "bm25"


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=f"an embedding model, or {BM25}")
    add("--vectors", metavar="DIR", help="saves the documents' vectors there, or reads them again")
    add("--language", metavar="CODE", help="of BM25's stemmer, or none; default: en")
    add("--encoding", default="", metavar="CODEC", help="of files that are not UTF-8")
    streaming.add_dtype(parser)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser)
    add = parser.add_argument
    kinds = "a table with text, and perhaps id and title; a text on each line; or a BEIR folder"
    add("documents", metavar="DOCUMENTS", help=kinds)
    add("queries", metavar="QUERIES", help="the same")
    add("--top-k", type=int, default=10, metavar="N", help="default: %(default)s")
    add("--rerank", metavar="SOURCE", help="a cross-encoder")
    add("--candidates", type=int, metavar="N", help="the documents to rerank; default: 100")
    add("--dimensions", type=int, metavar="N", help="uses only the first numbers of the vectors")
    add("--max-length", type=int, help="tokens to embed; default: as in the model's training")
    about = "JSON Lines, or a TREC run if it ends in .trec; default: standard output"
    add("--output", metavar="FILE", help=about)


def check_flags(args: argparse.Namespace) -> None:
    idle: tuple[str, ...]
    idle = ("vectors", "dimensions", "max_length") if args.source == BM25 else ("language",)
    has_model = args.source != BM25 or getattr(args, "rerank", "") or getattr(args, "teacher", "")
    idle += () if has_model else ("dtype",)
    for name in (name for name in idle if getattr(args, name, None) is not None):
        raise UserError(f"--{name.replace('_', '-')} does not apply to {args.source}. Remove it.")


def read(name: str, what: str, encoding: str) -> beir.Texts:
    if (path := paths.absolute(name)).is_dir():
        stem = "corpus" if what == "document" else "queries"
        return beir.read_texts(beir.Folder(path, encoding).file(stem), what)
    return beir.read_texts(File(path, encoding), what)


def run(args: argparse.Namespace) -> None:
    from bert_jax.inference import search
    from bert_jax.scoring import bm25, retrieval

    check_flags(args)
    if args.candidates is not None and not args.rerank:
        raise UserError("--candidates goes with --rerank. Name a cross-encoder, or remove it.")
    candidates = 100 if args.candidates is None else args.candidates
    depth = search.depth(args.top_k, candidates if args.rerank else None)
    documents = read(args.documents, "document", args.encoding)
    queries = read(args.queries, "query", args.encoding)
    ids, texts, asked = list(documents), list(documents.values()), list(queries.values())
    with output.opened(args.output) as out, contextlib.ExitStack() as stack:
        reranker = args.rerank and stack.enter_context(
            streaming.engine_for(args.rerank, args.dtype)
        )
        if reranker:
            search.relevance(reranker, [])  # Another kind of model is refused before the search.
        if args.source == BM25:
            hits = bm25.BM25(texts, args.language or "en").search(asked, depth)
        else:
            with streaming.engine_for(args.source, args.dtype) as engine:
                more = args.vectors, args.dimensions, args.max_length
                hits = search.search(engine, asked, texts, depth, *more)
        if reranker:
            hits = search.reranked(reranker, asked, texts, hits, args.top_k)
        found = retrieval.as_run(list(queries), ids, hits)
        is_run = (args.output or "").lower().endswith(".trec")
        for line in retrieval.run_lines(found) if is_run else _lines(found, queries, documents):
            out.write(line.encode(errors="backslashreplace"))


def _lines(found: Any, queries: beir.Texts, documents: beir.Texts) -> Any:
    for name, own in found.items():
        results = [{"id": k, "score": round(v, 6), "text": documents[k]} for k, v in own.items()]
        line = {"id": name, "query": queries[name], "results": results}
        yield json.dumps(line, ensure_ascii=False) + "\n"
