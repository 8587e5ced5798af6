"""Write a vector for each line of a file, or with --layers one for each token and layer."""

import argparse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bert_jax.cli.common import streaming
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.errors import UserError
from bert_jax.io.table_writers import JSON_WRITERS, NEW, WRITERS

layers = list_of(int)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    streaming.add_arguments(parser)
    about = "the name of one of the model's, such as query or document, or a text to put first"
    parser.add_argument("--prompt", metavar="TEXT", help=about)
    parser.epilog = "--output may be a .jsonl, .json, .npy or .parquet."
    add = parser.add_mutually_exclusive_group().add_argument
    add("--pooling", help="such as mean, cls or max (default: the model's own, else mean)")
    add("--layers", type=layers, help="as in --layers=-1,-2; 0 is the embeddings")


def run(args: argparse.Namespace) -> None:
    def pooled(engine: Any, lines: Sequence[streaming.Line]) -> list[dict[str, Any]]:
        from bert_jax.inference.hidden_states import embed

        texts = [line.texts for line in lines]
        found = embed(engine, texts, args.pooling, args.max_length, args.prompt)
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

    if args.layers and args.prompt:
        raise UserError("--prompt is for one vector of each text. Leave out --layers.")
    if args.layers:
        streaming.stream(args, by_token, lines_at_once=32)
    else:
        streaming.stream(args, pooled, JSON_WRITERS | {"npy": _array, "parquet": _parquet})


def _array(stream: Any, records: Iterator[dict[str, Any]]) -> None:
    """A row for each line, which for an empty line is zeros."""

    def write_header(rows: int, width: int) -> None:
        header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
        stream.seek(0)
        np.lib.format.write_array_header_1_0(stream, header)  # It is 128 bytes for any shape.

    write_header(rows := 0, width := 0)
    for rows, record in enumerate(records, 1):
        if vector := record.get("embedding"):
            stream.seek(128 + 4 * (width := len(vector)) * (rows - 1))
            stream.write(np.array(vector, "<f4").tobytes())
    stream.truncate(128 + 4 * width * rows)
    write_header(rows, width)


def _parquet(stream: Any, records: Iterator[dict[str, Any]]) -> None:
    columns = {"line": int, "id": str, "embedding": list[float]}
    WRITERS["parquet"](stream, NEW, columns, (list(map(x.get, columns)) for x in records))


def _rounded(values: np.ndarray) -> Any:
    return values.astype(float).round(6).tolist()
