"""Learn a WordPiece vocabulary from text."""

import argparse
import logging
import shlex
from collections.abc import Iterator, Sequence

import tqdm

from bert_jax import paths
from bert_jax.cli import corpus_flags
from bert_jax.corpus.documents import read_documents
from bert_jax.corpus.inputs import find_units
from bert_jax.corpus.layouts import Reading
from bert_jax.errors import UserError
from bert_jax.text.files import FILES
from bert_jax.text.learn import learn_mixture

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    corpus_flags.add_arguments(parser)
    add = parser.add_argument
    add("--size", type=int, required=True, metavar="N", help="the number of tokens")
    add("--output", required=True, metavar="DIR", help="the folder for vocab.txt")
    add("--lowercase", action=argparse.BooleanOptionalAction, default=True, help="default: yes")
    about = "default: with --lowercase, unless the words need their marks, as in Hindi or Thai"
    add("--strip-accents", action=argparse.BooleanOptionalAction, help=about)
    add("--sample", type=float, default=1, metavar="SHARE", help="of the documents; default: all")


def run(args: argparse.Namespace) -> None:
    folder, reading = paths.absolute(args.output), corpus_flags.reading(args)
    mixture = corpus_flags.mixture(args)
    if not 0 < args.sample <= 1:
        raise UserError(f"--sample is {args.sample}. It must be above 0, and 1 at most.")
    find_units(args.inputs)  # A mistyped last input should not wait for the others to be read.
    mixed = mixture.weights or mixture.exponent != 1
    groups = [[given] for given in args.inputs] if mixed else [args.inputs]
    with paths.exclusive(folder):
        for file in (folder / name for name in FILES if (folder / name).exists()):
            raise UserError(f"{file} exists. Name another --output, or delete it.")
        sources = (_texts(group, reading, args.sample) for group in groups)
        learn_mixture(sources, mixture.weight, args.size, args.lowercase, args.strip_accents).save(
            folder
        )
    output = shlex.quote(args.output)
    print(f"Wrote {args.size:,} tokens. Use them with bert-jax prepare --vocab {output}")


def _texts(inputs: Sequence[str], reading: Reading, sample: float) -> Iterator[str]:
    documents, document = read_documents(inputs, None, reading, sample), None
    for document in tqdm.tqdm(documents, unit=" documents", disable=None):
        yield " ".join(document)
    if document is None and sample < 1:
        _log.warning(
            "--sample drew no document of %s, so it has no share of the vocabulary. Raise "
            "--sample, or try --document line.",
            ", ".join(inputs),
        )
