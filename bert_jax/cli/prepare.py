"""Turn text into pre-masked pre-training records."""

import argparse
import importlib.util
import os
import shlex

from bert_jax import paths
from bert_jax.cli.common import corpus_flags
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.cli.show import print_report
from bert_jax.corpus.recipe import Recipe
from bert_jax.data.manifest import MANIFEST_FILE
from bert_jax.data.masking import Masking
from bert_jax.errors import UserError
from bert_jax.storage.locations import open_tokenizer

lengths = list_of(int)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    corpus_flags.add_arguments(parser)
    add, default = parser.add_argument, Recipe()
    add("--vocab", required=True, metavar="SOURCE", help="a model, a vocab.txt, or its folder")
    add("--output", required=True, metavar="DIR", help="a new folder, or an unfinished one")
    add(
        "--max-length",
        type=lengths,
        default=default.max_lengths,
        help="the tokens in a row, for each phase; default: 128,512",
    )
    about = "each length's share of the text; default: each has all of it"
    add("--length-shares", type=corpus_flags.numbers, default=(), metavar="A,B", help=about)
    add("--dupe-factor", type=int, default=default.dupe_factor, help="passes; default: %(default)s")
    add("--held-out", type=float, default=default.held_out, help="a share; default: %(default)s")
    about = "keeps near-duplicates, and the lines that many documents have"
    add("--no-dedup", action="store_true", help=about)
    add("--no-pack", action="store_true", help="one example in a row, as the original writes")
    add("--lowercase", action=argparse.BooleanOptionalAction, help="default: as the vocabulary")
    add("--seed", type=int, default=default.seed, help="of the shuffle, the pairs and the masks")
    add("--workers", type=int, default=min(os.cpu_count() or 1, 32), help="default: %(default)s")
    add("--beam", metavar="FLAGS", help="run on Apache Beam: --beam='--runner=DataflowRunner ...'")
    add = parser.add_argument_group("objective").add_argument
    add("--no-nsp", action="store_true", help="single stretches of text, not sentence pairs")
    add("--sentence-order", action="store_true", help="pairs in order or swapped, as for ALBERT")
    add("--whole-word", action="store_true", help="mask all the pieces of a word together")
    add("--mask-rate", type=float, default=default.masking.rate, help="default: %(default)s")
    add(
        "--mask-shares",
        type=corpus_flags.numbers,
        default=default.masking.shares,
        help="of [MASK], kept and random; default: 0.8,0.1,0.1",
    )


def run(args: argparse.Namespace) -> None:
    from bert_jax.corpus.prepare import prepare

    recipe = Recipe(
        max_lengths=args.max_length,
        length_shares=args.length_shares,
        dupe_factor=args.dupe_factor,
        held_out=args.held_out,
        packed=not args.no_pack,
        seed=args.seed,
        nsp=not args.no_nsp,
        sentence_order=args.sentence_order,
        masking=Masking(args.mask_rate, args.mask_shares, args.whole_word),
        mixture=corpus_flags.mixture(args),
        reading=corpus_flags.reading(args),
        dedup=not args.no_dedup,
        tokens=args.tokens,
    )
    tokenizer = open_tokenizer(args.vocab, args.lowercase)
    if args.beam is None:
        prepare(args.inputs, tokenizer, args.output, recipe, args.workers)
    elif "--runner" not in args.beam:
        raise UserError("--beam names no runner. To try it here, use --beam=--runner=FnApiRunner.")
    elif not importlib.util.find_spec("apache_beam"):
        raise UserError('--beam needs Apache Beam. In a clone, run pip install ".[beam]".')
    else:
        from bert_jax.corpus import beam

        beam.prepare(args.inputs, tokenizer, args.output, recipe, _words(args.beam))
    print_report(paths.read_json(paths.absolute(args.output) / MANIFEST_FILE))
    output = shlex.quote(args.output)
    print(f"See some with bert-jax show {output}. Train on them with --config.data.dir={output}")


def _words(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise UserError(f"--beam is {flags!r}: {error}. Quote its flags as in a shell.") from None
