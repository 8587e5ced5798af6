"""Adds up the cycle estimates and the collectives in the text of a compiled TPU program."""

import dataclasses
import math
import re
from collections.abc import Iterator

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?\("
)


@dataclasses.dataclass
class Collectives:
    kind: str
    count: int = 0
    # Of their results, on one chip.
    bytes: int = 0


def costs(text: str) -> tuple[int, list[Collectives]]:
    """Those of one step: what is in a loop counts once for each turn."""
    computations = _computations(text)
    cycles, by_kind = 0, dict[str, Collectives]()
    chains = set()
    for line, times in executed(computations, "ENTRY"):
        if estimate := re.search(r'"estimated_cycles":"(\d+)"', line):
            cycles += times * int(estimate[1])
        fused = re.search(r"calls=(%[\w.-]+)", line)
        for inner in [line, *(computations[fused[1]] if fused else ())]:
            if not (found := _COLLECTIVE.search(inner)):
                continue
            # One that overlaps with other work is repeated in each fusion that it spans.
            if chain := re.search(r'chain_id="\d+"', inner):
                if chain[0] in chains:
                    continue
                chains.add(chain[0])
            total = by_kind.setdefault(found[2], Collectives(found[2]))
            total.count += times
            # The result of a start holds the operand first.
            total.bytes += times * sum(_sizes(found[1])[-1:] if found[3] else _sizes(found[1]))
    return cycles, sorted(by_kind.values(), key=lambda each: each.kind)


def kernel_calls(text: str) -> int:
    """How often a step calls a Pallas kernel."""
    lines = executed(_computations(text), "ENTRY")
    return sum(times for line, times in lines if '"tpu_custom_call"' in line)


def _computations(text: str) -> dict[str, list[str]]:
    # A kernel's attributes run over several lines, one of which starts with "}}".
    found = re.finditer(
        r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}(?:$|, execution_thread)", text, re.M | re.S
    )
    return {match[1]: match[2].splitlines() for match in found}


def executed(
    computations: dict[str, list[str]], name: str, times: int = 1
) -> Iterator[tuple[str, int]]:
    """Each instruction outside of fusions, and how often it runs."""
    for line in computations[name]:
        if loop := re.search(r" while\(.*condition=(%[\w.-]+), body=(%[\w.-]+)", line):
            # A scan counts from 0 up to the one constant in its condition.
            limit = re.search(r"constant\((\d+)\)", "".join(computations[loop[1]]))
            yield from executed(computations, loop[2], times * (int(limit[1]) if limit else 1))
        elif call := re.search(r" call\(.*to_apply=(%[\w.-]+)", line):
            yield from executed(computations, call[1], times)
        else:
            yield line, times


def _sizes(shapes: str) -> list[int]:
    found = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shapes)
    return [
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sides.split(","))))
        for bits, sides in found
    ]
