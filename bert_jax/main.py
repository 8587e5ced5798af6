"""Trains or evaluates one config: `python -m bert_jax.main --config=configs/large_tpu.py`."""

import argparse
import sys
from collections.abc import Sequence

from ml_collections import ConfigDict

import bert_jax
from bert_jax.config import checked, flatten, override
from bert_jax.console import exit_status
from bert_jax.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python -m bert_jax.main",
        description="Trains or evaluates BERT. With no arguments, pre-trains a tiny one.",
        epilog="--config.KEY=VALUE sets any key, as in --config.optimizer.learning_rate=3e-5.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", default="tiny_cpu", help="FILE.py or a name, as in glue:mrpc")
    parser.add_argument("--workdir", help="the run's folder (default: $BERT_JAX_ROOT/runs/NAME)")
    parser.add_argument("--show", action="store_true", help="print every key and its value; stop")
    args, flags = parser.parse_known_args(argv)

    def command() -> None:
        config = checked(with_flags(bert_jax.get_config(args.config), flags))
        if args.show:
            print("\n".join(f"{key} = {value!r}" for key, value in flatten(config).items()))
            return
        from bert_jax import runner, summary

        results = runner.run(config, args.workdir)
        summary.show(config, args.workdir or runner.default_workdir(config), results)

    return exit_status(command)


def with_flags(config: ConfigDict, flags: Sequence[str]) -> ConfigDict:
    """Applies `--config.KEY=VALUE`, `--config.KEY VALUE`, and a bare `--config.KEY` for true."""
    rest = list(flags)
    while rest:
        flag, has_value, value = rest.pop(0).partition("=")
        if not flag.startswith("--config."):
            raise UserError(f"{flag} is not a flag. Set a key with --config.KEY=VALUE.")
        key = flag.removeprefix("--config.")
        if not has_value:
            bare = not rest or rest[0].startswith("--")
            if bare and isinstance(flatten(config).get(key), str):
                raise UserError(f"{flag} needs a value. Write {flag}=VALUE.")
            value = "true" if bare else rest.pop(0)
        override(config, key, value)
    return config


if __name__ == "__main__":
    sys.exit(main())
