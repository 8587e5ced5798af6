"""Print the report of prepared records, and a few examples with their masks."""

import argparse
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bert_jax import paths
from bert_jax.cli.common.corpus_flags import count
from bert_jax.corpus import report
from bert_jax.data import manifest, tfrecords
from bert_jax.errors import UserError
from bert_jax.storage.locations import open_tokenizer
from bert_jax.text.tokenizer import Tokenizer

_MUCH_UNKNOWN_PERCENT = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("records", metavar="RECORDS", help="a folder that prepare wrote, or one .tfrecord file")
    add("--rows", type=int, default=3, metavar="N", help="default: %(default)s")
    about = "of a run, to say how often that reads the text; default: 1e10"
    add("--budget", type=count, default=report.USUAL_BUDGET, metavar="TOKENS", help=about)
    add("--vocab", metavar="SOURCE", help="default: the vocab.txt beside the records")


def run(args: argparse.Namespace) -> None:
    file = paths.absolute(args.records)
    if not 1 <= args.rows <= 10_000:
        raise UserError(f"--rows is {args.rows}. It must be from 1 to 10,000.")
    if not file.exists() or (file.is_dir() and not (file / manifest.MANIFEST_FILE).exists()):
        raise UserError(f"There are no whole records in {file}. Make them with bert-jax prepare.")
    tokenizer = open_tokenizer(args.vocab or (file if file.is_dir() else file.parent))
    listed = (file if file.is_dir() else file.parent) / manifest.MANIFEST_FILE
    about = paths.read_json(listed) if listed.exists() else {}
    if file.is_dir():
        print_report(about, args.budget)
        file = paths.absolute(manifest.read_manifest(file, tokenizer).train[0].shards[0].path)
    batch = next(tfrecords.read_in_order([str(file)], tfrecords.read_shape(str(file)), args.rows))
    if batch["token_ids"].max() >= len(tokenizer):
        raise UserError(f"{file} was made with a larger vocabulary. Name that one with --vocab.")
    print("\nA prediction is written ⟦what the model sees→what it must predict⟧.")
    for text in _examples(batch, tokenizer, about.get("pairs")):
        print(f"\n{text}")


def print_report(about: Mapping[str, Any], budget: float = report.USUAL_BUDGET) -> None:
    print("\n".join(report.lines(about, budget)))
    if about["summary"].get("% [UNK]", 0) > _MUCH_UNKNOWN_PERCENT:
        print("Much of the text is [UNK]. Use a multilingual vocabulary, or learn one: vocab.")


def _examples(
    batch: dict[str, np.ndarray], tokenizer: Tokenizer, pairs: str | None
) -> Iterator[str]:
    for row, slot in zip(*np.nonzero(batch["example_weights"]), strict=True):
        tokens = np.array([tokenizer.vocab[i] for i in batch["token_ids"][row]], object)
        for k in np.flatnonzero(batch["mlm_weights"][row]):
            place, label = batch["mlm_places"][row, k], batch["mlm_labels"][row, k]
            tokens[place] = f"⟦{tokens[place]}→{tokenizer.vocab[label]}⟧"
        inside = batch["segment_ids"][row] == slot + 1
        second = ("B follows A", "they are swapped" if pairs == "sop" else "B is random")[
            batch["nsp_labels"][row, slot]
        ]
        about = f", {second}" if pairs or batch["type_ids"][row, inside].any() else ""
        yield f"Row {row + 1}, example {slot + 1}{about}:\n{' '.join(tokens[inside])}"
