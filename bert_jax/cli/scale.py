"""Pre-train a ladder of widths, and predict the best model and its loss for a budget."""

import argparse
import itertools
import logging
import math

from bert_jax import paths
from bert_jax.cli.common import sharing
from bert_jax.cli.common.comma_separated import list_of
from bert_jax.errors import UserError
from bert_jax.io import plots
from bert_jax.runtime import process

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", default="modern", help="default: %(default)s")
    about = "three or more; default: %(default)s"
    add("--widths", type=list_of(int), default="64,128,192,256", help=about)
    about = "of the longest run: one number, or one for each width; default: the config's own"
    add("--tokens", type=list_of(float), help=about)
    add("--output", metavar="DIR", help="default: $BERT_JAX_ROOT/runs/scale")
    add("--predict", type=int, metavar="WIDTH", help="default: the best width for the budget")
    budget = parser.add_mutually_exclusive_group().add_argument
    budget("--flops", type=float, help="a budget")
    budget("--dollars", type=float, help="a budget, with --topology and --price")
    add("--topology", help="a slice, such as v5e-16")
    add("--price", type=float, metavar="DOLLARS", help="of one chip for one hour")
    add("--mfu", type=float, metavar="PERCENT", help="of peak FLOP/s; default: as for plan")
    sharing.add_arguments(parser, "width")
    parser.epilog = "--config.KEY=VALUE sets a key in every run. data.dir must name records."
    parser.set_defaults(keys=[])


def run(args: argparse.Namespace) -> None:
    index, count = sharing.shard(args)
    _check(args)
    process.leave_accelerators_alone()
    from bert_jax.storage import workdir
    from bert_jax.sweeps import forecast, grid
    from bert_jax.sweeps.ladder import Ladder
    from bert_jax.sweeps.processes import chip_environments

    flops = _budget(args)
    chips = [] if args.chips is None else chip_environments(args.chips)
    output = paths.absolute(args.output) if args.output else paths.root() / "runs" / "scale"
    workdir.check_path(output)
    ladder = Ladder(args.config, args.keys, output)
    tokens = args.tokens or list(map(ladder.usual_tokens, args.widths))
    tokens *= len(args.widths) // len(tokens)
    # The widest takes the longest, so it starts first.
    rungs = [ladder.runs(*each) for each in sorted(zip(args.widths, tokens, strict=True))[::-1]]
    if (passes := max(tokens) / ladder.tokens_in_records) > forecast.MOST_PASSES:
        raise UserError(
            f"The longest run would read the records {passes:,.1f} times, and a law holds for "
            f"{forecast.MOST_PASSES} at most. Lower --tokens, or prepare more text."
        )
    own_rungs = rungs[index::count]
    if args.dry_run:
        for each in itertools.chain(*own_rungs):
            sharing.print_command(output / each.name, each.arguments)
        return
    grid.check_data({output / longest.name: longest.arguments for longest, *_ in own_rungs})
    chains = [{run.name: run.arguments for run in rung} for rung in own_rungs]
    if failed := grid.run(chains, output, "all", chips):
        raise UserError(f"These runs failed: {', '.join(failed)}. Run it again to retry them.")
    results = [ladder.result(run) for rung in rungs for run in rung]
    if None in results:
        _log.info("Other shards have runs left. When all are done, run this again for the fit.")
        return

    found, wanted = forecast.Forecast(ladder, list(filter(None, results))), None
    print("\n".join(found.lines()))
    try:
        if args.predict or flops:
            point = found.of_width(args.predict, flops) if args.predict else found.best_for(flops)
            print("\n".join(["", *found.advice(point)]))
            wanted = point
    finally:  # The plot shows why a prediction is declined, too.
        plots.save(str(output / "scale.png"), "bert-jax scale", lambda: found.figure(wanted))


def _check(args: argparse.Namespace) -> None:
    if len(set(args.widths)) != len(args.widths) or len(args.widths) < 3:
        raise UserError("--widths needs three or more different widths, as in 64,128,256.")
    if args.tokens and len(args.tokens) not in (1, len(args.widths)):
        raise UserError("--tokens needs one number, or one for each of --widths.")
    numbers = [("--tokens", x) for x in args.tokens or ()]
    numbers += [(f"--{x}", vars(args)[x]) for x in ("predict", "flops", "dollars", "price", "mfu")]
    for flag, value in numbers:
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"{flag} is {value}. It must be above 0.")
    if args.mfu and not 1 <= args.mfu <= 100:
        raise UserError(f"--mfu is {args.mfu}. It must be a percentage from 1 to 100.")
    if args.dollars and not (args.topology and args.price):
        raise UserError("--dollars needs --topology and --price, as for bert-jax plan.")
    if not args.dollars and (args.topology or args.price or args.mfu):
        raise UserError("--topology, --price and --mfu go with --dollars. Give that too.")


def _budget(args: argparse.Namespace) -> float:
    """In FLOPs. 0 means none."""
    from bert_jax.planning.plan import flops_in_chip_hour

    if args.dollars:
        return args.dollars / args.price * flops_in_chip_hour(args.topology, args.mfu)
    return args.flops or 0
