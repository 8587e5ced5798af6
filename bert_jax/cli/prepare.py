"""Turn text into pre-masked pre-training records."""

import argparse
import os

from bert_jax.corpus.prepare import Recipe, prepare


def lengths(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(","))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, Recipe()
    add("inputs", nargs="+", metavar="INPUT", help="text files, folders or globs")
    add("--vocab", required=True, metavar="SOURCE", help="a model, a vocab.txt, or its folder")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add("--max-length", type=lengths, default=default.max_lengths, help="default: 128,512")
    add("--dupe-factor", type=int, default=default.dupe_factor, help="passes; default: %(default)s")
    add("--held-out", type=float, default=default.held_out, help="a share; default: %(default)s")
    add("--no-pack", action="store_true", help="one example in a row, as the original writes")
    add("--lowercase", action=argparse.BooleanOptionalAction, help="default: as the vocabulary")
    add("--seed", type=int, default=default.seed)
    add("--workers", type=int, default=min(os.cpu_count() or 1, 16), help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    from bert_jax.weights.lookup import open_tokenizer  # It imports JAX, which workers do not need.

    recipe = Recipe(args.max_length, args.dupe_factor, args.held_out, not args.no_pack, args.seed)
    tokenizer = open_tokenizer(args.vocab, args.lowercase)
    for name, count in prepare(args.inputs, tokenizer, args.output, recipe, args.workers).items():
        print(f"{count:>15,}  {name}")
    print(f"Train on them with --config.data.dir={args.output}")
