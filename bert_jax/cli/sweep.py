"""Train over tasks x learning rates x batch sizes x seeds, or over any keys."""

import argparse
import os
from collections.abc import Sequence

from etils import epath

from bert_jax import paths
from bert_jax.cli import report
from bert_jax.cli.common import sharing
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.config import checked, flatten, get_config, with_flags
from bert_jax.errors import UserError
from bert_jax.runtime import process

# The keys that have a flag of their own.
_LISTED = {"rates": "optimizer.learning_rate", "batch_sizes": "train.batch_size", "seeds": "seed"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    start = parser.add_mutually_exclusive_group().add_argument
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
    add("--batch-sizes", type=list_of(int), help="comma-separated; default: 32")
    add("--seeds", type=list_of(int), help="comma-separated; default: 0")
    about = "varies any key, and may be repeated; the rate and the batch then have no default"
    add("--grid", action="append", default=[], metavar="KEY=VALUE,VALUE", help=about)
    about = (
        "the weights of the best trial among rates, batch sizes and seeds, those of each trial, or "
        "everything; default: best, and in pre-training all"
    )
    add("--keep", choices=("best", "each", "all"), help=about)
    sharing.add_arguments(parser, "trial, or --pretrain config")
    parser.epilog = "--config.KEY=VALUE sets a key in every trial."
    parser.set_defaults(keys=[])


def run(args: argparse.Namespace) -> None:
    index, count = sharing.shard(args)
    process.leave_accelerators_alone()
    from bert_jax.storage import workdir
    from bert_jax.storage.locations import settled
    from bert_jax.sweeps import grid, rates
    from bert_jax.sweeps.processes import chip_environments

    chips = [] if args.chips is None else chip_environments(args.chips)
    output = paths.absolute(args.output) if args.output else paths.root() / "runs" / "sweep"
    workdir.check_path(output)
    data = [f"--config.data.dir={paths.absolute(args.data)}"] if args.data else []
    flags, failed = [*args.keys, *data], list[str]()
    between, axes = _intermediate(args, data, count), _settle_axes(args)
    is_pretraining = any(get_config(grid.spec_of(x)).task == "pretrain" for x in args.tasks)
    keep = args.keep or ("all" if is_pretraining else "best")

    def is_trained(folder: epath.Path, arguments: list[str]) -> bool:
        title = str(folder).removeprefix(f"{output}/")
        if args.dry_run:
            sharing.print_command(folder, arguments)
        elif not grid.finish(folder, arguments, "all", title):
            failed.append(title)
        return title not in failed

    def fine_tune(
        init: str | None, folder: epath.Path, index: int, count: int, start: list[str]
    ) -> None:
        """`start` has the arguments of any pre-training that `init` comes from."""
        file = start[0].removeprefix("--config=").partition(":")[0] if start else ""
        registered = [f"--register={file}"] if os.path.isfile(file) else []  # It may have blocks.
        chosen = rates.Rates(args.rates, init or "", start, folder, may_write=not args.dry_run)
        if between:
            if not is_trained(
                folder / "intermediate", [*between, f"--config.init={init}", *registered]
            ):
                return
            init = str(folder / "intermediate")
        model_flags = [] if init is None else [f"--config.init={init}"]
        own = [*model_flags, *flags, *registered]
        whole = grid.Grid(args.tasks, chosen.of, args.batch_sizes, args.seeds, own, axes)
        if args.dry_run:
            for name, arguments in list(whole.trials().items())[index::count]:
                sharing.print_command(folder / name, arguments)
        else:
            model = f"{folder.name}/" if args.pretrain else ""
            names = grid.sweep(whole, folder, keep, index, count, chips)
            failed.extend(model + name for name in names)

    if args.pretrain or between:  # A mistake should not wait for the first training to end.
        some_rates: tuple[Sequence[float], list[str]] = args.rates or rates.PAPER, []
        planned = grid.Grid(
            args.tasks, lambda _: some_rates, args.batch_sizes, args.seeds, flags, axes
        )
        planned.check(with_data=not args.dry_run)
    if between:
        grid.check_trial(args.intermediate, between, with_data=not args.dry_run)
    if not args.pretrain:
        if args.pretrain_key:
            raise UserError("--pretrain-key goes with --pretrain. Use --config.KEY=VALUE.")
        fine_tune(args.init and settled(args.init), output, index, count, [])
    for name, arguments in list(_pretrainings(args).items())[index::count]:
        folder = output / name / "pretrained"
        if is_trained(folder, arguments):
            fine_tune(str(folder), folder.parent, 0, 1, arguments)
    results = "*/*/*/results.json" if args.pretrain else "*/*/results.json"
    if not args.dry_run and paths.matching(output, results):
        report.show([output])
    if failed:
        raise UserError(f"These trials failed: {', '.join(failed)}. Run it again to retry them.")


def _settle_axes(args: argparse.Namespace) -> dict[str, list[str]] | None:
    """Fills in the rates, batch sizes and seeds. None if the trials vary in nothing else."""
    from bert_jax.sweeps import grid
    from bert_jax.sweeps.axes import parse

    axes, has_model = parse(args.grid), args.init is not None or args.pretrain
    first = flatten(with_flags(get_config(grid.spec_of(args.tasks[0])), args.keys))
    for key in axes:
        if grid.is_flagged(key, args.keys) or key == "init" and has_model:
            raise UserError(f"--grid varies {key}, which is also set for all trials. Remove one.")
    if not has_model and args.intermediate:
        raise UserError("--intermediate starts from --init or --pretrain. Name one.")
    if not (has_model or "init" in axes or first["init"] or first["task"] == "pretrain"):
        raise UserError("Name the model to fine-tune with --init, or pre-training in --tasks.")
    is_usual = has_model and not axes
    for name, key in _LISTED.items():
        listed, flag = vars(args)[name], f"--{name.replace('_', '-')}"
        if listed and (key in axes or grid.is_flagged(key, args.keys)):
            raise UserError(f"{flag} varies {key}, which another flag sets too. Remove one.")
        if grid.is_flagged(key, args.keys) and first[key] is not None:
            setattr(args, name, [first[key]])
        elif listed and key != "seed":
            axes[key] = list(map(str, listed))
    if "seed" in axes:
        raise UserError("--grid varies settings. List the seeds in --seeds.")
    args.batch_sizes, args.seeds = args.batch_sizes or [32], args.seeds or [first["seed"] or 0]
    return None if is_usual else axes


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
