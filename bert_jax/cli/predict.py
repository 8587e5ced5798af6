"""Classify, tag, answer or fill masks in each line of a file, by the head that the model has."""

import argparse
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from bert_jax.cli import streaming
from bert_jax.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    streaming.add_arguments(parser)
    parser.add_argument("--top-k", type=int, default=5, help="for each [MASK]; default: 5")


def run(args: argparse.Namespace) -> None:
    def compute(engine: Any, lines: Sequence[streaming.Line]) -> list[dict[str, Any]]:
        from bert_jax.heads.kinds import HEADS
        from bert_jax.inference import heads

        def texts(count: int, what: str, holding: str = "") -> list[Any]:
            for line in lines:
                if len(line.texts) != count or not re.search(holding, line.texts[0]):
                    raise UserError(f"{args.input}, line {line.number}: this model needs {what}.")
            return [line.texts if count == 2 else line.texts[0] for line in lines]

        kind = heads.main_kind(engine)
        if HEADS[kind].decode:
            found = heads.decoded(engine, kind, [line.texts for line in lines], args.max_length)
            return [vars(p) if dataclasses.is_dataclass(p) else {"prediction": p} for p in found]
        if args.max_length:
            raise UserError("--max-length is for classifiers. This model reads texts whole.")
        if kind == "span":
            return list(map(vars, heads.answer(engine, texts(2, "QUESTION ||| CONTEXT"))))
        if kind == "tagger":
            tagged = heads.tag(engine, texts(1, "one text"))
            return [{"spans": list(map(vars, own))} for own in tagged]
        masked = texts(1, "one text with a [MASK]", heads.mask_pattern(engine))
        filled = heads.fill_masks(engine, masked, args.top_k)
        return [{"masks": [list(map(vars, mask)) for mask in own]} for own in filled]

    streaming.stream(args, compute)
