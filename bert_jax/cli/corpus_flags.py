"""The flags that `prepare` and `vocab` share: which text, how to read it and how to mix it."""

import argparse

from bert_jax.cli.comma_separated import list_of
from bert_jax.corpus.layouts import DOCUMENT_RULES, Reading
from bert_jax.corpus.recipe import Mixture

numbers = list_of(float)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files, folders, globs, or tfds:NAME[:SPLIT]")
    add = parser.add_argument_group("reading and mixing").add_argument
    add("--text-field", default="text", metavar="NAME", help="of JSON Lines, Parquet and TFDS")
    add("--language", default="en", metavar="CODE", help="for splitting sentences; default: en")
    add("--document", choices=DOCUMENT_RULES, default="auto", help="what a document is")
    add("--encoding", default="", metavar="CODEC", help="of text that is not Unicode")
    add(
        "--weights",
        type=numbers,
        default=(),
        metavar="A,B",
        help="each INPUT's share of the text",
    )
    add("--exponent", type=float, default=1.0, help="or shares by size to this power; mBERT: 0.7")


def reading(args: argparse.Namespace) -> Reading:
    return Reading(args.text_field, args.language, args.document, args.encoding)


def mixture(args: argparse.Namespace) -> Mixture:
    chosen = Mixture(args.weights, args.exponent)
    chosen.check(args.inputs)
    return chosen
