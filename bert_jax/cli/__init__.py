"""The `bert-jax` command: one file for each verb, with `add_arguments` and `run`."""

import argparse
from collections.abc import Sequence

from bert_jax import __version__
from bert_jax.cli import prepare, score, show, vocab
from bert_jax.console import exit_status

_VERBS = {"prepare": prepare, "show": show, "vocab": vocab, "score": score}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "bert-jax", epilog="To train or evaluate, use python -m bert_jax.main."
    )
    parser.add_argument("--version", action="version", version=__version__)
    verbs = parser.add_subparsers(dest="verb", required=True)
    for name, verb in _VERBS.items():
        verb.add_arguments(verbs.add_parser(name, help=verb.__doc__, description=verb.__doc__))
    args = parser.parse_args(argv)
    return exit_status(lambda: _VERBS[args.verb].run(args))
