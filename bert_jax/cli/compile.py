"""Compile a config's train step for a TPU slice, without one, and say whether it fits."""

import argparse
import json
from typing import Any

from bert_jax.config import Draft, get_config, with_flags
from bert_jax.runtime import process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help="as for main; so is --config.KEY=VALUE")
    parser.add_argument("--topology", required=True, help="a slice, such as v5e-16 or v4-32")
    about = "only the phase with rows of this length; default: every phase"
    parser.add_argument("--length", type=int, default=0, help=about)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(keys=[])


def run(args: argparse.Namespace) -> None:
    draft = Draft(with_flags(get_config(args.config), args.keys))
    process.leave_accelerators_alone()
    from bert_jax.planning.compile import compile_config

    report = compile_config(draft, args.topology, args.length)
    if args.json:
        print(json.dumps(report, indent=2))
        return
    layers = "scanned" if report["scan"] else "unrolled"
    print(f"{draft['name']} on {args.topology}, {report['devices']} devices")
    chunks = f"train.accumulation={report['accumulation']}"
    print(f"{report['vocab_size']:,} tokens in the vocabulary, {layers} layers, {chunks}")
    for phase in report["phases"]:
        _print_phase(phase)


def _print_phase(phase: dict[str, Any]) -> None:
    used = f"{phase['memory_bytes'] / 2**30:.2f}" if phase["memory_bytes"] else "more than all"
    verdict = "fits" if phase["fits"] else "DOES NOT FIT"
    print(f"\n{phase['rows']:,} rows of {phase['length']}: {verdict}")
    print(f"  Memory for each chip  {used} of {phase['capacity_bytes'] / 2**30:.2f} GiB")
    for each in phase.get("collectives", ()):
        print(f"  {each['kind']:<20}  {each['count']:,} in a step, {each['bytes'] / 1e6:,.1f} MB")
    if calls := phase.get("kernel_calls"):
        print(
            f"  Compiler's estimate   {phase['estimated_cycles']:,} cycles, without {calls} calls "
            "of splash attention, which has none. It is no timing."
        )
    elif cycles := phase.get("estimated_cycles"):
        print(
            f"  Compiler's estimate   {cycles:,} cycles, {phase['estimated_percent_of_peak']:.0f}% "
            "of peak. It is no timing, and leaves out the collectives."
        )
    print(f"  Compiled in           {phase['compile_seconds']:.0f} s")
    for remedy in phase.get("advice", ()):
        print(f"  Try: {remedy}")
