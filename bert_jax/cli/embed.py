"""Write a vector for each line of a file, or with --layers one for each token and layer."""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_jax.cli.common import streaming
from bert_jax.cli.common.comma_separated import list_of

layers = list_of(int)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    streaming.add_arguments(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--pooling", help="such as mean, cls or max (default: the model's own, else mean)")
    add("--layers", type=layers, help="as in --layers=-1,-2; 0 is the embeddings")


def run(args: argparse.Namespace) -> None:
    def pooled(engine: Any, lines: Sequence[streaming.Line]) -> list[dict[str, Any]]:
        from bert_jax.inference.hidden_states import embed

        found = embed(engine, [line.texts for line in lines], args.pooling, args.max_length)
        return [{"embedding": vector} for vector in _rounded(found)]

    def by_token(engine: Any, lines: Sequence[streaming.Line]) -> list[dict[str, Any]]:
        """The layout of the original's extract_features.py."""
        from bert_jax.inference.hidden_states import layers_of

        examples = engine.examples([line.texts for line in lines], engine.length(args.max_length))
        found, results = dict(layers_of(engine, examples, args.layers)), []
        for index, (line, example) in enumerate(zip(lines, examples, strict=True)):
            features = [
                {
                    "token": engine.tokenizer.vocab[token],
                    "layers": [
                        {"index": i, "values": v} for i, v in zip(args.layers, own, strict=True)
                    ],
                }
                for token, own in zip(
                    example.ids, _rounded(found[index].swapaxes(0, 1)), strict=True
                )
            ]
            results.append({"linex_index": line.number - 1, "features": features})
        return results

    if args.layers:
        streaming.stream(args, by_token, lines_at_once=32)
    else:
        streaming.stream(args, pooled)


def _rounded(values: np.ndarray) -> Any:
    return values.astype(float).round(6).tolist()
