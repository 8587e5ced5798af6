"""Fine-tune over tasks x learning rates x batch sizes x seeds."""

import argparse
import os
import re
import shlex
from collections.abc import Sequence

from etils import epath

from bert_jax import paths
from bert_jax.cli import report
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.config import checked, get_config, with_flags
from bert_jax.errors import UserError
from bert_jax.runtime import process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    start = parser.add_mutually_exclusive_group(required=True).add_argument
    start("--init", metavar="SOURCE", help="the model to fine-tune; '' for random weights")
    start(
        "--pretrain", type=list_of(str), metavar="CONFIGS", help="or pre-train each of these first"
    )
    add("--pretrain-key", action="append", default=[], metavar="KEY=VALUE", help="as data.dir=DIR")
    about = "trained once, for every trial to start from, as with mnli for rte, mrpc and stsb"
    add("--intermediate", metavar="TASK", help=about)
    about = "as optimizer.learning_rate=2e-5"
    add("--intermediate-key", action="append", default=[], metavar="KEY=VALUE", help=about)
    add("--data", default="", metavar="DIR", help="GLUE's folder; default: tensorflow-datasets")
    add("--output", metavar="DIR", help="default: $BERT_JAX_ROOT/runs/sweep")
    tasks = "cola,sst2,mrpc,stsb,qqp,mnli,qnli,rte"
    add("--tasks", type=list_of(str), default=tasks, help="or configs; default: %(default)s")
    about = "default: half, once and twice the run's own; for Base on a benchmark, the paper's four"
    add("--rates", type=list_of(float), help=about)
    add(
        "--batch-sizes",
        type=list_of(int),
        default="32",
        help="comma-separated; default: %(default)s",
    )
    add("--seeds", type=list_of(int), default="0", help="comma-separated; default: %(default)s")
    add(
        "--keep",
        choices=("best", "each", "all"),
        default="best",
        help="the weights of each task's best trial (default), those of each trial, or everything",
    )
    add(
        "--shard",
        default="0/1",
        metavar="I/N",
        help="every Nth trial, or --pretrain config, from the Ith",
    )
    about = "runs N fine-tuning trials at a time, each on one chip; default: each on all chips"
    add("--chips", type=int, metavar="N", help=about)
    add("--dry-run", action="store_true", help="print the trials' commands")
    parser.epilog = "--config.KEY=VALUE sets a key in every trial."
    parser.set_defaults(keys=[])


def run(args: argparse.Namespace) -> None:
    shard = re.fullmatch(r"(\d+)/(\d+)", args.shard)
    if not shard or int(shard[1]) >= int(shard[2]):
        raise UserError(f"--shard is {args.shard!r}. Give I/N with I from 0 to below N, as in 0/4.")
    process.leave_accelerators_alone()
    from bert_jax.storage import workdir
    from bert_jax.storage.locations import settled
    from bert_jax.sweeps import grid, rates
    from bert_jax.sweeps.processes import chip_environments

    chips = [] if args.chips is None else chip_environments(args.chips)
    output = paths.absolute(args.output) if args.output else paths.root() / "runs" / "sweep"
    workdir.check_path(output)
    index, count = int(shard[1]), int(shard[2])
    data = [f"--config.data.dir={paths.absolute(args.data)}"] if args.data else []
    flags, failed = [*args.keys, *data], list[str]()
    between = _intermediate(args, data, count)

    def is_trained(folder: epath.Path, arguments: list[str]) -> bool:
        title = str(folder).removeprefix(f"{output}/")
        if args.dry_run:
            _print_command(folder, arguments)
        elif not grid.finish(folder, arguments, "all", title):
            failed.append(title)
        return title not in failed

    def fine_tune(init: str, folder: epath.Path, index: int, count: int, start: list[str]) -> None:
        """`start` has the arguments of any pre-training that `init` comes from."""
        file = start[0].removeprefix("--config=").partition(":")[0] if start else ""
        registered = [f"--register={file}"] if os.path.isfile(file) else []  # It may have blocks.
        chosen = rates.Rates(args.rates, init, start, folder, may_write=not args.dry_run)
        if between:
            if not is_trained(
                folder / "intermediate", [*between, f"--config.init={init}", *registered]
            ):
                return
            init = str(folder / "intermediate")
        own = [f"--config.init={init}", *flags, *registered]
        whole = grid.Grid(args.tasks, chosen.of, args.batch_sizes, args.seeds, own)
        if args.dry_run:
            for name, arguments in list(whole.trials().items())[index::count]:
                _print_command(folder / name, arguments)
        else:
            model = f"{folder.name}/" if args.pretrain else ""
            names = grid.sweep(whole, folder, args.keep, index, count, chips)
            failed.extend(model + name for name in names)

    if args.pretrain or between:  # A mistake should not wait for the first training to end.
        some_rates: tuple[Sequence[float], list[str]] = args.rates or rates.PAPER, []
        planned = grid.Grid(args.tasks, lambda _: some_rates, args.batch_sizes, args.seeds, flags)
        planned.check(with_data=not args.dry_run)
    if between:
        grid.check_trial(args.intermediate, between, with_data=not args.dry_run)
    if args.init is not None:
        if args.pretrain_key:
            raise UserError("--pretrain-key goes with --pretrain. Use --config.KEY=VALUE.")
        fine_tune(settled(args.init), output, index, count, [])
    for name, arguments in list(_pretrainings(args).items())[index::count]:
        folder = output / name / "pretrained"
        if is_trained(folder, arguments):
            fine_tune(str(folder), folder.parent, 0, 1, arguments)
    results = "*/*/*/results.json" if args.pretrain else "*/*/results.json"
    if not args.dry_run and paths.matching(output, results):
        report.show([output])
    if failed:
        raise UserError(f"These trials failed: {', '.join(failed)}. Run it again to retry them.")


def _intermediate(args: argparse.Namespace, data: list[str], shards: int) -> list[str]:
    """Its arguments of `main`, but for `init`. Empty if there is none."""
    from bert_jax.sweeps.grid import spec_of

    if not args.intermediate:
        if args.intermediate_key:
            raise UserError("--intermediate-key goes with --intermediate. Name a task, as mnli.")
        return []
    if shards > 1 and not args.pretrain:
        raise UserError(
            "With --shard, every machine would train --intermediate. Train it once with "
            "bert_jax.main, and name its workdir as --init."
        )
    own = [f"--config.{key}" for key in args.intermediate_key]
    return [f"--config={spec_of(args.intermediate)}", *data, *own]


def _pretrainings(args: argparse.Namespace) -> dict[str, list[str]]:
    """The arguments of `main` by each config's name."""
    found, flags = {}, [f"--config.{key}" for key in args.pretrain_key]
    for spec in args.pretrain or ():
        if get_config(spec).task != "pretrain":
            raise UserError(f"--pretrain has {spec}, which is no pre-training. Move it to --tasks.")
        if (name := checked(with_flags(get_config(spec), flags)).name) in found:
            raise UserError(
                f"Two configs of --pretrain are named {name}. Change one's config.name."
            )
        found[name] = [f"--config={spec}", *flags]
    return found


def _print_command(folder: epath.Path, arguments: list[str]) -> None:
    print("python -m bert_jax.main", shlex.join([f"--workdir={folder}", *arguments]))
