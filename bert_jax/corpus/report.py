"""The report of a corpus: for each input, what was kept, and what went and why."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from bert_jax.corpus.counts import CorpusCounts, by_name
from bert_jax.corpus.parts import LENGTHS

# That of the modern config.
USUAL_BUDGET = 10**10


def of_inputs(tally: CorpusCounts, inputs: Sequence[str]) -> list[dict[str, Any]]:
    """As the manifest keeps it."""
    found = []
    for source, name in enumerate(inputs):
        counts, sizes = by_name(tally.counts, source), by_name(tally.sizes, source)
        dropped = {
            why.removeprefix("dropped: "): {
                "count": count,
                "examples": tally.examples.get(f"{source} {why}", []),
            }
            for why, count in counts.items()
            if count and why.startswith("dropped: ")
        }
        kept = {key: sizes.get(key, 0) for key in ("documents", "tokens")}
        read = {key: sizes.get(key, 0) for key in ("words", "characters", "tokens read")}
        lengths = [sizes.get(f"tokens {most}", 0) for most in LENGTHS]
        found.append({"input": name, **kept, **read, "by length": lengths, "dropped": dropped})
    return found


def lines(manifest: Mapping[str, Any], budget: float = USUAL_BUDGET) -> Iterator[str]:
    """A manifest of an earlier release has no report of each input."""
    for name, value in manifest["summary"].items():
        yield f"{value:>15,{'.2f' if isinstance(value, float) else ''}}  {name}"
    for own in manifest.get("report", ()):
        yield f"\n{own['input']}: {own['documents']:,} documents of {own['tokens']:,} tokens."
        if own["tokens"]:
            yield (
                f"  {own['tokens read'] / own['words']:.2f} tokens for each word, and "
                f"{own['characters'] / own['tokens read']:.2f} characters for each token."
            )
            longer = list(itertools.accumulate(own["by length"][:0:-1]))[::-1]
            shares = (
                f"{n / own['tokens']:.0%} over {most:,}"
                for most, n in zip(LENGTHS, longer, strict=False)
            )
            yield f"  The tokens by the length of their document: {', '.join(shares)}."
        for why, dropped in own["dropped"].items():
            yield f"  {dropped['count']:,} dropped: {why}"
            yield from (f"      {example!r}" for example in dropped["examples"])
    for revision in manifest.get("revisions", ()):
        yield f"\nThe Hub's data set was read at {revision}."
    if tokens := manifest["summary"].get("training tokens"):
        yield f"\nA budget of {budget:,.0f} tokens reads this text {budget / tokens:,.1f} times."
