"""Learn a WordPiece vocabulary from text."""

import argparse

from bert_jax import paths
from bert_jax.corpus.documents import read_documents
from bert_jax.errors import UserError
from bert_jax.text.learn import learn_wordpiece
from bert_jax.text.wordpiece import VOCAB_FILE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="text files, folders or globs")
    add("--size", type=int, required=True, metavar="N", help="the number of tokens")
    add("--output", required=True, metavar="DIR", help="the folder for vocab.txt")
    add("--lowercase", action=argparse.BooleanOptionalAction, default=True, help="default: yes")


def run(args: argparse.Namespace) -> None:
    files, folder = paths.find_files(*args.inputs), paths.absolute(args.output)
    with paths.exclusive(folder):
        if (folder / VOCAB_FILE).exists():
            raise UserError(f"{folder / VOCAB_FILE} exists. Name another --output, or delete it.")
        texts = (" ".join(document) for document in read_documents(files))
        learn_wordpiece(texts, args.size, args.lowercase).save(folder)
    print(f"Wrote {args.size:,} tokens. Use them with bert-jax prepare --vocab {args.output}")
