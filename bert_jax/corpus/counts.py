"""What is counted of a corpus on the way, for the plan and for the report."""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping

# How many documents stand for the held-out split.
_CANDIDATES = 2**15
_EXAMPLES, _EXAMPLE_CHARACTERS = 3, 80


@dataclasses.dataclass
class CorpusCounts:
    """Its size is bounded, it is JSON, and counts add up to the same in any order."""

    # Each key is the number of an input, a space, and a name. The summary has the sums of `counts`.
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    # Of what was dropped.
    examples: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # The tokens of the documents, and of the parts, that have the lowest keys. That of a part ends
    # with its document's.
    first_documents: dict[str, int] = dataclasses.field(default_factory=dict)
    first_parts: dict[str, int] = dataclasses.field(default_factory=dict)

    def count(self, source: int, counts: Mapping[str, int]) -> None:
        _add(self.counts, {f"{source} {name}": count for name, count in counts.items()})

    def measure(self, source: int, sizes: Mapping[str, int]) -> None:
        _add(self.sizes, {f"{source} {name}": size for name, size in sizes.items()})

    def drop(self, source: int, name: str, example: str, count: int = 1) -> None:
        self.count(source, {name: count})
        shown = " ".join(example[: 2 * _EXAMPLE_CHARACTERS].split())[:_EXAMPLE_CHARACTERS]
        self.show(f"{source} {name}", [shown])

    def show(self, key: str, examples: Iterable[str]) -> None:
        both = {*self.examples.get(key, ()), *examples}
        self.examples[key] = sorted(both, key=lambda x: (zlib.crc32(x.encode()), x))[:_EXAMPLES]

    def candidates(self, by_part: bool) -> list[tuple[str, int]]:
        return sorted((self.first_parts if by_part else self.first_documents).items())[:_CANDIDATES]


def by_name(counted: Mapping[str, int], source: int | None = None) -> dict[str, int]:
    """Those of one input, or the sums over all."""
    sums: dict[str, int] = {}
    for key, count in sorted(counted.items()):
        number, _, name = key.partition(" ")
        if source in (None, int(number)):
            _add(sums, {name: count})
    return sums


def add_counts(tallies: Iterable[CorpusCounts]) -> CorpusCounts:
    total = CorpusCounts()
    for tally in tallies:
        _add(total.counts, tally.counts)
        _add(total.sizes, tally.sizes)
        for key, examples in tally.examples.items():
            total.show(key, examples)
        total.first_documents |= tally.first_documents
        total.first_parts |= tally.first_parts
        if len(total.first_parts) > 2 * _CANDIDATES:
            total.first_documents = dict(total.candidates(by_part=False))
            total.first_parts = dict(total.candidates(by_part=True))
    return total


def _add(sums: dict[str, int], more: Mapping[str, int]) -> None:
    for name, count in more.items():
        sums[name] = sums.get(name, 0) + int(count)
