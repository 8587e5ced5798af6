"""The plan of `prepare`: what is held out, how inputs mix, and where each part goes."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence

from bert_jax.corpus.counts import CorpusCounts, by_name
from bert_jax.corpus.duplicates import HeldOut
from bert_jax.corpus.parts import LIKE_HELD_OUT, Cutter, Part, note_drop
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.tokenized import Tokenized
from bert_jax.errors import UserError

HELD_OUT_BUCKET = -1

_BUCKET_TOKENS = 2**21
_MOST_HELD_OUT_TOKENS = 2**20
_MOST_REPEATS = 100

_log = logging.getLogger(__name__)


class NoPairs(UserError):
    """The corpus cannot give meaningful sentence pairs."""


@dataclasses.dataclass(frozen=True)
class Plan:
    # Each is a random sample of the corpus that fits in memory.
    buckets: int
    # The keys of documents, or of parts and their documents.
    held_out: frozenset[str]
    # For each input, how often a pass uses each of its parts, on average.
    repeats: tuple[float, ...]
    # Tokens in a part, on average.
    mean_length: float

    @functools.cached_property
    def held_out_documents(self) -> frozenset[str]:
        """Those that are held out, whole or in part."""
        return frozenset(key[-32:] for key in self.held_out)

    def is_held_out(self, part: Part) -> bool:
        return part.document in self.held_out or part.key + part.document in self.held_out

    def buckets_of(self, part: Part) -> Iterator[int]:
        """A held-out part goes to a training bucket too, to bar its duplicates from there."""
        yield int(part.key[8:24], 16) % self.buckets
        if self.is_held_out(part):
            yield HELD_OUT_BUCKET


def dealt(
    document: Tokenized, cutter: Cutter, plan: Plan, held_out: HeldOut, tally: CorpusCounts
) -> list[tuple[int, bytes]]:
    """Its parts, each with a bucket to go to. It has none if it is like a held-out document."""
    if document.key not in plan.held_out_documents and held_out.resembles(document.signature):
        note_drop(tally, LIKE_HELD_OUT, document, cutter.tokenizer)
        return []
    parts = cutter.parts(document)
    return [(bucket, part.to_bytes()) for part in parts for bucket in plan.buckets_of(part)]


def make_plan(tally: CorpusCounts, recipe: Recipe, inputs: Sequence[str]) -> Plan:
    sizes = [tally.sizes.get(f"{source} tokens", 0) for source in range(len(inputs))]
    if not (total := sum(sizes)):
        dropped = "; ".join(f"{n:,} {name}" for name, n in by_name(tally.counts).items() if n)
        raise UserError(f"No text is left of the input ({dropped}). Give other text.")
    if recipe.nsp:
        _check_pairs_make_sense(tally, recipe)
    return Plan(
        -(-total // _BUCKET_TOKENS),
        _held_out(tally, min(recipe.held_out * total, _MOST_HELD_OUT_TOKENS), total),
        _repeats(sizes, recipe, inputs),
        total / by_name(tally.sizes)["parts"],
    )


def _check_pairs_make_sense(tally: CorpusCounts, recipe: Recipe) -> None:
    sizes = by_name(tally.sizes)
    if sizes["parts of one sentence"] > 0.9 * sizes["parts"]:
        raise NoPairs(
            "Nearly every document has one sentence, so no sentence has a next one and sentence "
            "pairs would be meaningless. Keep blank lines only between documents, or join each "
            "file's sentences with --document file, or do without pairs with --no-nsp."
        )
    if len(tally.first_documents) == 1 and not recipe.sentence_order:
        cause = "The corpus is one document, so a random second sentence has no other to come from"
        if len(tally.first_parts) == 1:
            raise NoPairs(
                f"{cause} and sentence pairs would be meaningless. Give several files, put a "
                "blank line between documents, or do without pairs with --no-nsp."
            )
        _log.warning("%s. Its parts stand in for documents, which weakens NSP.", cause)


def _held_out(tally: CorpusCounts, tokens: float, total: int) -> frozenset[str]:
    if not tokens:
        return frozenset()
    most = max(2 * tokens, total / 4)
    chosen = _first(tally.candidates(by_part=False), tokens)
    if (not chosen or sum(chosen.values()) > most) and len(tally.first_parts) > len(
        tally.first_documents
    ):
        _log.warning("There are few documents, so parts of them are held out.")
        chosen = _first(tally.candidates(by_part=True), tokens)
    if not chosen:
        _log.warning("No held-out split: each side needs two documents, and there are too few.")
    elif sum(chosen.values()) > most:
        share = 100 * sum(chosen.values()) / total
        _log.warning(
            "The two held-out documents are %.0f%% of the text. A share of 0 keeps them.", share
        )
    return frozenset(chosen)


def _first(candidates: Sequence[tuple[str, int]], tokens: float) -> dict[str, int]:
    """Two or more, and half of them at most."""
    chosen: dict[str, int] = {}
    for key, size in candidates[: len(candidates) // 2] if len(candidates) >= 4 else ():
        if tokens <= 0 and len(chosen) >= 2:
            break
        chosen[key], tokens = size, tokens - size
    return chosen


def _repeats(sizes: Sequence[int], recipe: Recipe, inputs: Sequence[str]) -> tuple[float, ...]:
    """A pass stays as large as the corpus."""
    weights = [recipe.mixture.weight(i, size) if size else 0 for i, size in enumerate(sizes)]
    repeats = [
        round(weight * sum(sizes) / (sum(weights) * max(size, 1)), 9)
        for weight, size in zip(weights, sizes, strict=True)
    ]
    for name, times in zip(inputs, repeats, strict=True):
        if times > _MOST_REPEATS or (recipe.mixture.weights and not times):
            raise UserError(
                f"{name} has too little text for its share: a pass may repeat it {_MOST_REPEATS} "
                "times at most. Lower its weight, raise --exponent, or remove it."
            )
    return tuple(repeats)
