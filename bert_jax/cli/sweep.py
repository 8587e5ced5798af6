"""Fine-tune over tasks x learning rates x batch sizes x seeds. The default is the paper's grid."""

import argparse
import re
import shlex
from collections.abc import Callable
from typing import Any

from bert_jax import paths
from bert_jax.cli import report
from bert_jax.errors import UserError


def _list_of(kind: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def values(text: str) -> list[Any]:
        return [kind(part.strip()) for part in text.split(",")]

    return values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--init", required=True, metavar="SOURCE", help="the model to fine-tune")
    add("--data", default="", metavar="DIR", help="GLUE's folder; default: tensorflow-datasets")
    add("--output", metavar="DIR", help="default: $BERT_JAX_ROOT/runs/sweep")
    tasks = "cola,sst2,mrpc,stsb,qqp,mnli,qnli,rte"
    add("--tasks", type=_list_of(str), default=tasks, help="or configs; default: %(default)s")
    add("--rates", type=_list_of(float), default="5e-5,4e-5,3e-5,2e-5", help="default: %(default)s")
    add("--batch-sizes", type=_list_of(int), default="32", help="default: %(default)s")
    add("--seeds", type=_list_of(int), default="0", help="default: %(default)s")
    add(
        "--keep",
        choices=("best", "each", "all"),
        default="best",
        help="the weights of each task's best trial (default), those of each trial, or everything",
    )
    add("--shard", default="0/1", metavar="I/N", help="take every Nth trial, from the Ith on")
    add("--dry-run", action="store_true", help="print the trials' commands")
    parser.epilog = "--config.KEY=VALUE sets a key in every trial."
    parser.set_defaults(keys=[])


def run(args: argparse.Namespace) -> None:
    shard = re.fullmatch(r"(\d+)/(\d+)", args.shard)
    if not shard or int(shard[1]) >= int(shard[2]):
        raise UserError(f"--shard is {args.shard!r}. Give I/N with I from 0 to below N, as in 0/4.")
    report.leave_accelerators_alone()
    from bert_jax.sweeps import grid
    from bert_jax.weights.locations import settled

    output = paths.absolute(args.output) if args.output else paths.root() / "runs" / "sweep"
    flags = [f"--config.init={settled(args.init)}", *args.keys]
    flags += [f"--config.data.dir={paths.absolute(args.data)}"] if args.data else []
    whole = grid.Grid(args.tasks, args.rates, args.batch_sizes, args.seeds, flags)
    if args.dry_run:
        for name, arguments in list(whole.trials().items())[int(shard[1]) :: int(shard[2])]:
            print("python -m bert_jax.main", shlex.join([f"--workdir={output / name}", *arguments]))
        return
    failed = grid.sweep(whole, output, args.keep, int(shard[1]), int(shard[2]))
    if any(output.glob("*/*/results.json")):
        report.show([output])
    if failed:
        raise UserError(f"These trials failed: {', '.join(failed)}. Run it again to retry them.")
