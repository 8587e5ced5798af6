"""Trains or evaluates one config: `python -m bert_jax.main --config=configs/large_tpu.py`."""

import argparse
import sys
from collections.abc import Sequence

from etils import epath

import bert_jax
from bert_jax.config import Draft, with_flags
from bert_jax.console import exit_status
from bert_jax.runtime import process


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bert_jax.main",
        description="Trains or evaluates BERT. With no arguments, pre-trains a tiny one.",
        epilog="--config.KEY=VALUE sets any key, as in --config.optimizer.learning_rate=3e-5. "
        "--register FILE runs a file of yours, for an init that has blocks of its own.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", default="tiny_cpu", help="FILE.py or a name, as in glue:mrpc")
    parser.add_argument("--workdir", help="the run's folder (default: $BERT_JAX_ROOT/runs/NAME)")
    parser.add_argument(
        "--show", action="store_true", help="print every key as the run would resolve it; stop"
    )
    return parser


def _shown(draft: Draft, workdir: epath.Path) -> list[str]:
    has_data = "data.raw_text" in draft.keys and (draft["data.dir"] or draft["data.train"])
    if draft["init"] or draft["vocab"] or draft["resume_from"] or has_data or workdir.exists():
        from bert_jax.checking.preview import preview

        return preview(draft, workdir)
    return ["# With a model and data, the run would choose some of the defaults.", *draft.lines()]


def main(argv: Sequence[str] | None = None) -> int:
    args, flags = make_parser().parse_known_args(argv)

    def command() -> None:
        # A draft knows which keys the user set. The run chooses the others.
        draft = Draft(with_flags(bert_jax.get_config(args.config), flags))
        if args.show:
            print("\n".join(_shown(draft, draft.workdir(args.workdir))))
            return
        from bert_jax.cli.common import summary
        from bert_jax.runner.run import run
        from bert_jax.runtime import hosts

        with hosts.leaving_on_failure():
            results = run(draft, args.workdir, arguments=sys.argv[1:] if argv is None else argv)
        if hosts.is_first():
            summary.show(draft.locked(), draft.workdir(args.workdir), results)

    return exit_status(command)


if __name__ == "__main__":
    process.collect_garbage_rarely()
    sys.exit(main())
