"""Add hard negatives to a table of queries and positives, from an embedding model or BM25."""

import argparse
import itertools
import logging
from typing import Any

from bert_jax import paths
from bert_jax.cli.common import search_flags
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.errors import UserError
from bert_jax.io import output, table_writers
from bert_jax.io.datasets import beir
from bert_jax.io.datasets.documents import Document
from bert_jax.io.datasets.pair_tables import NO_LABEL, Named, read_pairs
from bert_jax.io.datasets.pairs import MOST_NEGATIVES, Pairs, pairs_of
from bert_jax.io.tables import File

_log = logging.getLogger(__name__)


def margin(text: str) -> float | None:
    return None if text == "none" else float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    search_flags.add_arguments(parser)
    add = parser.add_argument
    add("pairs", metavar="PAIRS", help="a table, or a BEIR folder for its qrels/train.tsv")
    add("--output", required=True, metavar="TABLE", help="a .jsonl, .csv, .tsv, .parquet or .xlsx")
    about = (
        "of the query and the positive, if they have other names or other columns may judge them"
    )
    add("--columns", type=list_of(str), metavar="QUERY,POSITIVE", help=about)
    add("--documents", metavar="DOCUMENTS", help=f"more to draw from: {search_flags.DOCUMENTS}")
    add("--negatives", type=int, default=3, metavar="N", help="for each row; default: %(default)s")
    about = "a negative scores this share below the positive, or none; default: %(default)s"
    add("--margin", type=margin, default=0.05, metavar="SHARE", help=about)
    add("--teacher", metavar="SOURCE", help="a cross-encoder, whose scores are added as a column")


def run(args: argparse.Namespace) -> None:
    from bert_jax.inference import mining, search
    from bert_jax.inference.passages import NO_SPLIT
    from bert_jax.inference.vectors import Corpus

    search_flags.check(args, args.teacher)
    if not 1 <= args.negatives <= MOST_NEGATIVES:
        raise UserError(
            f"--negatives is {args.negatives}. It must be from 1 to {MOST_NEGATIVES:,}."
        )
    if args.margin is not None and not 0 <= args.margin < 1:
        raise UserError(f"--margin is {args.margin}. Give a share from 0 to below 1, or none.")
    write = output.format_of(args.output, table_writers.WRITERS)
    pairs, whole = _read_pairs(args)
    more, length = search_flags.read_documents(args) if args.documents else ([], 0)
    queries = list(dict.fromkeys(row.fields[0] for row in pairs.rows))
    with (
        output.file(args.output) as stream,
        search_flags.cross_encoder(args.teacher, args.dtype) as teacher,
    ):
        with search_flags.embedder(args) as engine:
            sizes = search.passage_sizes(engine, length)
            have = {document.with_title for document in whole + more * (sizes == NO_SPLIT)}
            texts = dict.fromkeys(x for row in pairs.rows for x in row.fields[1:] if x not in have)
            whole += [Document("", text) for text in texts]
            corpus = Corpus([*more, *whole], [sizes] * len(more) + [NO_SPLIT] * len(whole))
            if engine:
                index = search.by_model(engine, queries, corpus, args.vectors)
            else:
                index = search.by_bm25(args.language or "en", queries, corpus)
        found = mining.hard_negatives(index, pairs.rows, queries, args.negatives, args.margin)
        lists = [[*row.fields, *own] for row, own in zip(pairs.rows, found, strict=True)]
        width = max(3, *map(len, lists))
        header = "query", "positive", *(f"negative_{n}" for n in range(1, width - 1))
        columns: dict[str, Any] = dict.fromkeys(header, str)
        rows: list[list[Any]] = [[*own, *[None] * (width - len(own))] for own in lists]
        if teacher:
            both = [(query, text) for query, *documents in lists for text in documents]
            scores = iter(search.relevance(teacher, both).astype(float).round(5).tolist())
            for row, own in zip(rows, lists, strict=True):
                row.append(list(itertools.islice(scores, len(own) - 1)))
            columns["scores"] = list[float]
        write(stream, table_writers.NEW, columns, rows)
    if short := sum(len(own) < args.negatives for own in found):
        _log.warning(
            f"{short:,} row(s) have fewer than {args.negatives} new negatives, since too few "
            "documents match and score below the positive. They are kept. --margin none gives "
            "them more."
        )
    print(f"Wrote {len(rows):,} rows with {sum(map(len, found)):,} new negatives to {args.output}")


def _read_pairs(args: argparse.Namespace) -> tuple[Pairs, list[Document]]:
    """Also the documents of a BEIR folder."""
    if (path := paths.absolute(args.pairs)).is_dir():
        folder = beir.Folder(path, args.encoding)
        return pairs_of(folder.split("train"), {}), list(folder.documents)
    if args.columns and len(args.columns) != 2:
        raise UserError("--columns takes two names, with a comma between them.")
    named = Named(args.columns[0], args.columns[1], NO_LABEL) if args.columns else Named()
    try:
        pairs = read_pairs(
            [File(file, args.encoding) for file in paths.find_files(args.pairs)], named
        )
    except UserError as error:
        remedy = " In mine, --columns takes the place of those keys." * ("data." in str(error))
        raise UserError(f"{error}{remedy * ('data.encoding' not in str(error))}") from None
    if pairs.kind != "positives":
        raise UserError(f"{path} has scores or single texts. Give the columns query and positive.")
    return pairs, []
