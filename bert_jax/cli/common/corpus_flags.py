"""The flags that `prepare` and `vocab` share: which text, how to read it and how to mix it."""

import argparse

from bert_jax.cli.common.comma_separated import list_of
from bert_jax.corpus import filters
from bert_jax.corpus.recipe import Mixture
from bert_jax.corpus.steps import read_step
from bert_jax.corpus.text_layouts import DOCUMENT_RULES, Reading

numbers = list_of(float)


def count(text: str) -> int:
    if not 1 <= (number := float(text)) < 1e15:
        raise ValueError(text)
    return round(number)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "files, folders, globs, hf://datasets/ORG/NAME[@REVISION]/GLOB, or tfds:NAME[:SPLIT]"
    add("inputs", nargs="+", metavar="INPUT", help=about)
    add = parser.add_argument_group("reading and mixing").add_argument
    add("--text-field", default="text", metavar="NAME", help="of JSON Lines, Parquet and TFDS")
    add("--language", default="en", metavar="CODE", help="for splitting sentences; default: en")
    add("--document", choices=DOCUMENT_RULES, default="auto", help="what a document is")
    add("--encoding", default="", metavar="CODEC", help="of all text files; default: UTF-8")
    about = "reads only about so many, from the start of each file, as in 1e9; default: all"
    add("--tokens", type=count, default=0, metavar="N", help=about)
    about = "keeps documents by a column, as in 'language_score>=0.9'; may be repeated"
    add("--keep", action="append", default=[], metavar="CONDITION", help=about)
    add("--block-urls", metavar="FILE", help="drops the documents of its sites, one on each line")
    about = "drops the documents that share 13 words in a row with a benchmark; may be repeated"
    add("--exclude", action="append", default=[], metavar="FILES", help=about)
    about = "a function that changes or drops each document; these run last, in this order"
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
    steps = list(map(filters.keep, args.keep))
    if args.block_urls:
        steps.append(filters.block_urls(args.block_urls, args.encoding))
    if args.exclude:
        steps.append(filters.exclude(args.exclude, args.encoding))
    steps += map(read_step, args.step)
    return Reading(args.text_field, args.language, args.document, args.encoding, tuple(steps))


def mixture(args: argparse.Namespace) -> Mixture:
    chosen = Mixture(args.weights, args.exponent)
    chosen.check(args.inputs)
    return chosen
