"""The `bert-jax` command: one file for each verb, with `add_arguments` and `run`."""

import argparse
import importlib
from collections.abc import Sequence

from bert_jax import __version__
from bert_jax.console import exit_status

_VERBS = (
    "prepare",
    "show",
    "vocab",
    "plan",
    "compile",
    "check",
    "sweep",
    "report",
    "errors",
    "score",
    "export",
    "predict",
    "embed",
    "search",
    "mine",
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "bert-jax", epilog="To train or evaluate, use python -m bert_jax.main."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="verb", required=True)
    for name in _VERBS:
        verb = importlib.import_module(f"{__name__}.{name}")
        about = verb.__doc__
        verb.add_arguments(
            commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, rest = parser.parse_known_args(argv)
    # A verb that takes --config.KEY=VALUE gives `keys` a default.
    if rest and "keys" not in args:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    args.keys = rest
    return exit_status(lambda: importlib.import_module(f"{__name__}.{args.verb}").run(args))
