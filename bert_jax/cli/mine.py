"""Add hard negatives to a table of queries and positives, from an embedding model or BM25."""

import argparse
import contextlib
import itertools
import logging
from typing import Any

from bert_jax import paths
from bert_jax.cli import search
from bert_jax.cli.common import streaming
from bert_jax.errors import UserError
from bert_jax.io import output, table_writers
from bert_jax.io.datasets import beir
from bert_jax.io.datasets.pairs import MOST_NEGATIVES, Pairs, pairs_of, read_pairs
from bert_jax.io.tables import File, Table

_log = logging.getLogger(__name__)


def margin(text: str) -> float | None:
    return None if text == "none" else float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    search.add_shared_arguments(parser)
    add = parser.add_argument
    add("pairs", metavar="PAIRS", help="a table, or a BEIR folder for its qrels/train.tsv")
    add("--output", required=True, metavar="TABLE", help="a .jsonl, .csv, .tsv, .parquet or .xlsx")
    add("--documents", metavar="FILE", help="more documents to draw from, as for search")
    add("--negatives", type=int, default=3, metavar="N", help="for each row; default: %(default)s")
    about = "a negative scores this share below the positive, or none; default: %(default)s"
    add("--margin", type=margin, default=0.05, metavar="SHARE", help=about)
    add("--teacher", metavar="SOURCE", help="a cross-encoder, whose scores are added as a column")


def run(args: argparse.Namespace) -> None:
    from bert_jax.inference import mining
    from bert_jax.inference.search import relevance

    search.check_flags(args)
    if not 1 <= args.negatives <= MOST_NEGATIVES:
        raise UserError(
            f"--negatives is {args.negatives}. It must be from 1 to {MOST_NEGATIVES:,}."
        )
    if args.margin is not None and not 0 <= args.margin < 1:
        raise UserError(f"--margin is {args.margin}. Give a share from 0 to below 1, or none.")
    write, (pairs, documents) = table_writers.writer_for(args.output), _read(args)
    queries = [row.fields[0] for row in pairs.rows]
    with output.opened(args.output) as out, contextlib.ExitStack() as stack:
        if teacher := args.teacher and stack.enter_context(
            streaming.engine_for(args.teacher, args.dtype)
        ):
            relevance(teacher, [])  # Another kind of model is refused before the search.
        if args.source == search.BM25:
            miner = mining.by_bm25(args.language or "en", queries, documents)
        else:
            with streaming.engine_for(args.source, args.dtype) as engine:
                miner = mining.by_model(engine, queries, documents, args.vectors)
        found = mining.hard_negatives(miner, pairs, documents, args.negatives, args.margin)
        lists = [[*row.fields, *own] for row, own in zip(pairs.rows, found, strict=True)]
        width = max(3, *map(len, lists))
        header = "query", "positive", *(f"negative_{n}" for n in range(1, width - 1))
        rows: list[list[Any]] = [[*own, *[None] * (width - len(own))] for own in lists]
        if teacher:
            both = [(query, text) for query, *texts in lists for text in texts]
            scores = iter(relevance(teacher, both).astype(float).round(5).tolist())
            for row, own in zip(rows, lists, strict=True):
                row.append(list(itertools.islice(scores, len(own) - 1)))
            header += ("scores",)
        write(
            out, Table(paths.absolute(args.output), "json", header, lambda: iter(()), ""), {}, rows
        )
    if short := sum(len(own) < args.negatives for own in found):
        _log.warning(
            f"{short:,} row(s) have fewer than {args.negatives} new negatives, since too few "
            "documents score below the positive. They are kept. --margin none gives them more."
        )
    print(f"Wrote {len(rows):,} rows with {sum(map(len, found)):,} new negatives to {args.output}")


def _read(args: argparse.Namespace) -> tuple[Pairs, list[str]]:
    documents = []
    if (path := paths.absolute(args.pairs)).is_dir():
        qrels = beir.Folder(path, args.encoding).split("train")
        pairs, documents = pairs_of(qrels, {}), list(qrels.documents.values())
    else:
        pairs = read_pairs([File(file, args.encoding) for file in paths.find_files(args.pairs)])
    if pairs.kind != "positives":
        raise UserError(f"{path} has scores or single texts. Give the columns query and positive.")
    if args.documents:
        documents += search.read(args.documents, "document", args.encoding).values()
    # A corpus stays as it is, so that the vectors that a search saved fit.
    have = set(documents)
    others = (text for row in pairs.rows for text in row.fields[1:] if text not in have)
    return pairs, documents + list(dict.fromkeys(others))
