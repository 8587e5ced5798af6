"""Trains or evaluates one config: `python -m bert_jax.main --config=configs/large_tpu.py`."""

import argparse
import gc
import sys
from collections.abc import Sequence

import bert_jax
from bert_jax.config import checked, flatten, with_flags
from bert_jax.console import exit_status


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bert_jax.main",
        description="Trains or evaluates BERT. With no arguments, pre-trains a tiny one.",
        epilog="--config.KEY=VALUE sets any key, as in --config.optimizer.learning_rate=3e-5.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", default="tiny_cpu", help="FILE.py or a name, as in glue:mrpc")
    parser.add_argument("--workdir", help="the run's folder (default: $BERT_JAX_ROOT/runs/NAME)")
    parser.add_argument("--show", action="store_true", help="print every key and its value; stop")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args, flags = make_parser().parse_known_args(argv)

    def command() -> None:
        config = checked(with_flags(bert_jax.get_config(args.config), flags))
        if args.show:
            print("\n".join(f"{key} = {value!r}" for key, value in flatten(config).items()))
            return
        from bert_jax.cli import summary
        from bert_jax.runner.run import default_workdir, run
        from bert_jax.runtime import hosts

        with hosts.leaving_on_failure():
            results = run(config, args.workdir, arguments=sys.argv[1:] if argv is None else argv)
        if hosts.is_first():
            summary.show(config, args.workdir or default_workdir(config), results)

    return exit_status(command)


if __name__ == "__main__":
    # Importing and tracing make millions of objects that live on, and each collection walks them.
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)
