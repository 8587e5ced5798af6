"""Estimate a run's tokens, FLOPs, memory, hours, price and storage on a TPU slice."""

import argparse
import json
import math
import textwrap
from typing import Any

from bert_jax.config import Draft, get_config, with_flags
from bert_jax.errors import UserError
from bert_jax.runtime import process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--config", required=True, help="as for main; so is --config.KEY=VALUE")
    add("--topology", required=True, help="a slice, such as v5e-16 or v4-32")
    add("--price", type=float, metavar="DOLLARS", help="of one chip for one hour")
    add("--mfu", type=float, metavar="PERCENT", help="of peak FLOP/s; default: 20 to 35, by chip")
    add("--json", action="store_true", help="print JSON")
    parser.set_defaults(keys=[])


def run(args: argparse.Namespace) -> None:
    draft = Draft(with_flags(get_config(args.config), args.keys))
    if args.price is not None and not 0 <= args.price < math.inf:
        raise UserError(f"--price is {args.price}. Give the dollars for one chip and one hour.")
    if args.mfu is not None and not 1 <= args.mfu <= 100:
        raise UserError(f"--mfu is {args.mfu}. It must be a percentage from 1 to 100.")
    process.leave_accelerators_alone()
    from bert_jax.planning.plan import plan

    report = plan(draft, args.topology, args.price, args.mfu)
    print(json.dumps(report, indent=2) if args.json else _as_text(draft["name"], report))


def _as_text(name: str, report: dict[str, Any]) -> str:
    price = (
        "give --price for one chip-hour" if report["price"] is None else f"${report['price']:,.2f}"
    )
    muon = report["optimizer_flops"]
    totals = {
        "Parameters": f"{report['parameters']:,}",
        "Tokens": f"{report['tokens']:,}",
        "FLOPs": f"{report['flops']:.3g}" + (f", and {muon:.3g} in Muon" if muon else ""),
        "Hours": f"{report['hours']:,.1f} ({report['chip_hours']:,.1f} chip-hours)",
        "Price": price,
        "Records": f"{report['records_bytes'] / 1e9:,.1f} GB",
        "Checkpoints": f"{report['checkpoint_bytes'] / 1e9:,.1f} GB in {report['checkpoints']}",
    }
    lines = [f"Estimates for {name} on {report['topology']} ({report['chips']} chips)", ""]
    lines += [f"  {title:<12} {value}" for title, value in totals.items()] + [""]
    lines += [
        f"  {p['steps']:,} steps of {p['rows']:,} x {p['length']} tokens: {p['hours']:,.1f} hours, "
        f"{p['memory_bytes'] / 2**30:.1f} of {report['capacity_bytes'] / 2**30:.1f} GiB on a chip"
        for p in report["phases"]
    ]
    for title in "warnings", "assumptions":
        lines += ["", title.capitalize()] * bool(report[title])
        lines += [
            textwrap.fill(f"  - {text}", 100, subsequent_indent="    ") for text in report[title]
        ]
    return "\n".join(lines)
