"""Cuts parts into examples: sentence pairs by the paper's recipe (appendix A.2), or stretches."""

import bisect
import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.corpus.parts import Part
from bert_jax.data.packing import fitted_lengths

_SHORT_SHARE = 0.1


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    a: np.ndarray
    # None without sentence pairs.
    b: np.ndarray | None = None
    # The label: B is random, or for sentence order the two are swapped.
    random_b: bool = False


def stretches(parts: Sequence[Part], max_tokens: int, rng: random.Random) -> Iterator[Pair]:
    """Every token once. The cuts of a long part fall elsewhere in each pass."""
    for part in parts:
        size = len(part.ids)
        # What is left over is shared between the two ends, so that all between them is full.
        first = rng.randint(0, size % max_tokens) if size > max_tokens else 0
        for start, stop in itertools.pairwise([0, *range(first, size, max_tokens), size]):
            if start < stop:
                yield Pair(part.ids[start:stop])


def sentence_pairs(parts: Sequence[Part], max_tokens: int, rng: random.Random) -> Iterator[Pair]:
    """Walks through each part. A random B comes from another document among them."""
    all_bounds = [_bounds(part, max_tokens) for part in parts]
    for part, bounds in zip(parts, all_bounds, strict=True):
        target = rng.randint(2, max_tokens) if rng.random() < _SHORT_SHARE else max_tokens
        start = 0
        while start < len(bounds) - 1:
            stop = _reach(bounds, start, target)
            cut = rng.randrange(start + 1, stop) if stop - start > 1 else stop
            a = part.ids[bounds[start] : bounds[cut]]
            if random_b := cut == stop or rng.random() < 0.5:
                other = _other(parts, part, rng)
                theirs = all_bounds[other]
                first = rng.randrange(len(theirs) - 1)
                b = parts[other].ids[theirs[first] : theirs[_reach(theirs, first, target - len(a))]]
                start = cut  # The sentences after A were not used, and start the next chunk.
            else:
                b = part.ids[bounds[cut] : bounds[stop]]
                start = stop
            length_a, length_b = fitted_lengths(len(a), len(b), max_tokens)
            yield Pair(_trim(a, length_a, rng), _trim(b, length_b, rng), random_b)


def ordered_pairs(parts: Sequence[Part], max_tokens: int, rng: random.Random) -> Iterator[Pair]:
    """Neighbouring runs of sentences, swapped half of the time. A lone sentence is cut in two."""
    for part in parts:
        bounds, start = _bounds(part, max_tokens), 0
        target = rng.randint(2, max_tokens) if rng.random() < _SHORT_SHARE else max_tokens
        while start < len(bounds) - 1:
            stop = _reach(bounds, start, target)
            cuts = bounds[start + 1 : stop] or range(bounds[start] + 1, bounds[stop])
            # A last sentence of one token is paired with the one before it.
            if not cuts and start:
                start, cuts = start - 1, [bounds[start]]
            cut = rng.choice(cuts or [bounds[stop]])
            a, b = part.ids[bounds[start] : cut], part.ids[cut : bounds[stop]]
            length_a, length_b = fitted_lengths(len(a), len(b), max_tokens)
            a, b = _trim(a, length_a, rng), _trim(b, length_b, rng)
            yield Pair(b, a, True) if rng.random() < 0.5 else Pair(a, b)
            start = stop


def _bounds(part: Part, max_tokens: int) -> list[int]:
    """Where sentences start and end. One that no row could hold is cut up, and so not lost."""
    bounds = [0]
    for end in part.ends.tolist():
        if end - bounds[-1] > max_tokens:
            bounds += range(bounds[-1], end, max(1, max_tokens // 4))[1:]
        bounds.append(end)
    return bounds


def _reach(bounds: list[int], start: int, tokens: int) -> int:
    """Where a run of one or more sentences stops once it has `tokens`."""
    return bisect.bisect_left(bounds, bounds[start] + tokens, start + 1, len(bounds) - 1)


def _other(parts: Sequence[Part], own: Part, rng: random.Random) -> int:
    """A part of another document. Where the draws find none, another part will do."""
    fallback = 0
    for _ in range(20):
        index = rng.randrange(len(parts))
        if parts[index].document != own.document:
            return index
        fallback = fallback if parts[index] is own else index
    return fallback


def _trim(ids: np.ndarray, length: int, rng: random.Random) -> np.ndarray:
    """A coin for each token too many says whether it leaves from the front or the back."""
    front = rng.getrandbits(len(ids) - length).bit_count()
    return ids[front : front + length]
