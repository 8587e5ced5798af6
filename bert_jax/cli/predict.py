"""Predict for each row of a table, or for each line of a file, by the head that the model has."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from bert_jax.cli import predict_table, streaming
from bert_jax.cli.comma_separated import list_of
from bert_jax.errors import UserError

_NEEDS = {"span": (2, "QUESTION ||| CONTEXT"), "tagger": (1, "one text")}
_NEEDS |= {"mlm": (1, "one text with a [MASK]")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    streaming.add_arguments(parser, "a CSV, TSV, .xlsx or Parquet table, or ")
    add = parser.add_argument
    about = "labels, or tokens for a [MASK]; default: 1 in a table, else all labels or 5 tokens"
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
    from bert_jax.inference import heads

    kind = heads.main_kind(engine)
    count, what = _NEEDS.get(kind, (0, ""))
    holding = heads.mask_pattern(engine) if kind == "mlm" else ""
    for line in lines:
        if count not in (0, len(line.texts)) or not re.search(holding, line.texts[0]):
            raise UserError(f"{args.input}, line {line.number}: this model needs {what}.")
    texts = [line.texts[0] if count == 1 else line.texts for line in lines]

    def fields(found: Any) -> dict[str, Any]:
        if kind == "tagger":
            return {"spans": list(map(vars, found))}
        if kind == "mlm":
            return {"masks": [list(map(vars, mask)) for mask in found]}
        if kind == "classifier" and args.top_k:
            best = sorted(found.scores.items(), key=lambda item: -item[1])[: args.top_k]
            return vars(found) | {"scores": dict(best)}
        return vars(found) if dataclasses.is_dataclass(found) else {"prediction": found}

    return list(map(fields, heads.predict(engine, texts, args.top_k or 5, args.max_length)))
