"""Predict for each row of a table, or for each line of a file, by the head that the model has."""

import argparse
from collections.abc import Sequence
from typing import Any

from bert_jax.cli.common import predict_table, streaming
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    streaming.add_arguments(parser, "a CSV, TSV, .xlsx or Parquet table, or ")
    add = parser.add_argument
    about = "labels, or tokens for a [MASK]; default: 1 in a table, else 100 labels or 5 tokens"
    add("--top-k", type=int, help=about)
    add = parser.add_argument_group("tables").add_argument
    add("--text", default="", metavar="COLUMN", help="or the question; default: as in training")
    add("--pair", default="", metavar="COLUMN", help="a second text, or the context")
    add(
        "--choices",
        type=list_of(str),
        default=(),
        metavar="A,B",
        help="the columns to choose among",
    )
    add("--sheet", default="", metavar="NAME", help="of an .xlsx file")


def run(args: argparse.Namespace) -> None:
    if args.top_k is not None and args.top_k < 1:
        raise UserError(f"--top-k is {args.top_k}. It must be 1 or more.")
    if predict_table.is_asked(args):
        predict_table.run(args)
    else:
        streaming.stream(args, lambda engine, lines: _for_lines(args, engine, lines))


def _for_lines(
    args: argparse.Namespace, engine: Any, lines: Sequence[streaming.Line]
) -> list[dict[str, Any]]:
    from bert_jax.inference import prediction

    kind, request = prediction.request_for(engine, args.top_k, args.max_length, is_for_file=True)
    for line in lines:
        if fault := prediction.fault(kind, request, line.texts):
            raise UserError(f"{args.input}, line {line.number}: {fault}")
    results = prediction.predict(kind, request, [line.input for line in lines])
    return [kind.as_json(request, result) for result in results]
