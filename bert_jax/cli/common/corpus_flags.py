"""The flags that `prepare` and `vocab` share: which text, how to read it and how to mix it."""

import argparse

from bert_jax.cli.common.comma_separated import list_of
from bert_jax.corpus.recipe import Mixture
from bert_jax.corpus.steps import read_step
from bert_jax.corpus.text_layouts import DOCUMENT_RULES, Reading

numbers = list_of(float)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders, globs, or tfds:NAME[:SPLIT]")
    add = parser.add_argument_group("reading and mixing").add_argument
    add("--text-field", default="text", metavar="NAME", help="of JSON Lines, Parquet and TFDS")
    add("--language", default="en", metavar="CODE", help="for splitting sentences; default: en")
    add("--document", choices=DOCUMENT_RULES, default="auto", help="what a document is")
    add("--encoding", default="", metavar="CODEC", help="of all text files; default: UTF-8")
    about = "a function that changes or drops each document; several run in this order"
    add("--step", action="append", default=[], metavar="FILE.py:NAME", help=about)
    add(
        "--weights",
        type=numbers,
        default=(),
        metavar="A,B",
        help="each INPUT's share of the text",
    )
    add("--exponent", type=float, default=1.0, help="or shares by size to this power; mBERT: 0.7")


def reading(args: argparse.Namespace) -> Reading:
    steps = tuple(map(read_step, args.step))
    return Reading(args.text_field, args.language, args.document, args.encoding, steps)


def mixture(args: argparse.Namespace) -> Mixture:
    chosen = Mixture(args.weights, args.exponent)
    chosen.check(args.inputs)
    return chosen
