"""Predict for each row of a table, or for each line of a file, by the head that the model has."""

import argparse
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from bert_jax.cli.common import predict_table, streaming
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.errors import UserError
from bert_jax.io.labels import read_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    streaming.add_arguments(parser, "a CSV, TSV, .xlsx or Parquet table, or ")
    add = parser.add_argument
    about = "labels, or tokens for a [MASK]; default: 1 in a table, else 100 labels or 5 tokens"
    add("--top-k", type=int, help=about)
    add = parser.add_argument_group("no training, with an embedding or NLI model").add_argument
    about = (
        "the classes, with commas between them or on the lines of a file: NAME or NAME=DESCRIPTION"
    )
    add("--labels", metavar="NAMES", help=about)
    about = "a text with {} for the class; default for NLI: 'This example is {}.'"
    add("--template", metavar="TEXT", help=about)
    add("--multi-label", action="store_true", help="an NLI model judges each class on its own")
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
    labels = _read_labels(args.labels, args.encoding) if args.labels is not None else None

    @functools.cache
    def stand_in(engine: Any) -> Any:
        from bert_jax.inference import zero_shot

        if labels is None:
            return zero_shot.refuse_idle(args.template, args.multi_label)
        return zero_shot.head_for(engine, labels, args.template, args.multi_label)

    if predict_table.is_asked(args):
        predict_table.run(args, stand_in)
    else:
        streaming.stream(args, lambda engine, x: _for_lines(args, engine, x, stand_in(engine)))


def _read_labels(given: str, encoding: str) -> dict[str, str]:
    """Each name with its description, which by default is the name."""
    parts = [entry.partition("=") for entry in read_names(given, encoding, "--labels")]
    is_listed = "=" in given and "," in given
    for (_, described, _), (name, sign, _) in itertools.pairwise(parts * is_listed):
        if described and not sign:
            raise UserError(
                f"In --labels, {name!r} may be a class, or more of the description before it. Put "
                "the classes on the lines of a file, or describe each of them."
            )
    labels = {name.strip(): (rest if sign else name).strip() for name, sign, rest in parts}
    if len(labels) < len(parts):
        raise UserError(f"--labels ({given}) has a repeated name. Correct it.")
    return labels


def _for_lines(
    args: argparse.Namespace, engine: Any, lines: Sequence[streaming.Line], stand_in: Any
) -> list[dict[str, Any]]:
    from bert_jax.inference import prediction

    kind, request = prediction.request_for(engine, args.top_k, args.max_length, (), True, stand_in)
    for line in lines:
        if fault := prediction.fault(kind, request, line.texts):
            raise UserError(f"{args.input}, line {line.number}: {fault}")
    results = prediction.predict(kind, request, [line.input for line in lines])
    return [kind.as_json(request, result) for result in results]
