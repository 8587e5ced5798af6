"""The `bert-jax` command: one file for each subcommand, with `add_arguments` and `run`."""

import argparse
from collections.abc import Sequence

from bert_jax import __version__
from bert_jax.cli import (
    check,
    compile,
    embed,
    errors,
    export,
    mine,
    plan,
    predict,
    prepare,
    report,
    scale,
    score,
    search,
    show,
    sweep,
    vocab,
)  # fmt: skip
from bert_jax.config.loading import register
from bert_jax.console import exit_status
from bert_jax.runtime import process

_COMMANDS = (
    *(prepare, show, vocab, plan, compile, check, sweep, report, scale),
    *(errors, score, export, predict, embed, search, mine),
)
_OPENING_MODELS = (export, predict, embed, search, mine)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bert-jax", epilog="To train or evaluate, use python -m bert_jax.main."
    )
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        name, about = command.__name__.rpartition(".")[2], command.__doc__
        subparser = subparsers.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
        if command in _OPENING_MODELS:
            about = "runs this file of yours, which registers the model's own head or blocks"
            subparser.add_argument("--register", metavar="FILE", help=about)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    process.collect_garbage_rarely()
    parser = make_parser()
    args, rest = parser.parse_known_args(argv)
    # A subcommand that takes --config.KEY=VALUE gives `keys` a default.
    if rest and "keys" not in args:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.keys = rest

    def run() -> None:
        if getattr(args, "register", None):
            register(args.register)
        args.run(args)

    return exit_status(run)
