"""Mixes several sets of records as they are read, as a function of the seed and the step.

Each set has the batches that it would have on its own. At each step, each place of the batch takes
the next row that one of the sets has in that place. The places of a step lie evenly around a circle
that the sets share out, and from step to step they turn by the golden ratio. So every batch has the
right shares to within a row, and no place gets more than a few batches ahead of another.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.data import stream
from bert_jax.data.manifest import Records
from bert_jax.data.packing import Arrays
from bert_jax.data.tfrecords import Shape, Split, blank_batch
from bert_jax.errors import UserError

_CIRCLE, _GOLDEN = 2**32, 0x9E3779B9
_STEPS_AT_ONCE = 1024


@dataclasses.dataclass(frozen=True)
class Weights:
    """Each set's share of the tokens. Empty: by the sizes of the sets, or as before the decay."""

    before_decay: tuple[float, ...] = ()
    in_decay: tuple[float, ...] = ()
    # The steps before the decay.
    decay_start: int = 0

    def shares(self, splits: Sequence[Split], is_decay: bool) -> np.ndarray:
        given = (self.in_decay if is_decay else ()) or self.before_decay
        weights = np.array(given or [split.rows * split.fill for split in splits], float)
        return weights / weights.sum()

    def tokens(self, splits: Sequence[Split], batch_size: int, first: int, last: int) -> np.ndarray:
        """About how many each set gives in those steps."""
        before = min(max(self.decay_start, first), last) - first
        fills, total = np.array([split.fill for split in splits]), np.zeros(len(splits))
        for is_decay, steps in (False, before), (True, last - first - before):
            shares = self.shares(splits, is_decay)
            total += steps * batch_size * splits[0].shape.length * shares / (shares / fills).sum()
        return total


def mixed(sources: Sequence[tuple[str, Records]], weights: Weights) -> Records:
    """Each of `sources` is a folder's name and records."""
    first_name, first = sources[0]
    for name, records in sources:
        for what, describe in (
            ("lengths", lambda x: [split.shape.length for split in x.train]),
            ("sentence pairs", lambda x: x.pairs or "none"),
            ("masks", lambda x: x.masking),
        ):
            if describe(records) != describe(first):
                raise UserError(
                    f"The {what} of the records {name} are {describe(records)}, and those of "
                    f"{first_name} {describe(first)}. Prepare both with the same flags."
                )

    def together(every: Sequence[Sequence[Split]]) -> Iterator[Split]:
        for length in sorted({split.shape.length for own in every for split in own}):
            splits = [split for own in every for split in own if split.shape.length == length]
            shape = Shape(*map(max, zip(*(vars(x.shape).values() for x in splits), strict=True)))
            yield Split(shape, tuple(shard for split in splits for shard in split.shards))

    counts = np.array([records.token_counts for _, records in sources], float)
    shares = weights.shares([records.train[0] for _, records in sources], is_decay=False)
    scales = shares * counts[shares > 0].sum() / counts.sum(1)
    train, dev = (
        tuple(together([getattr(x, name) for _, x in sources])) for name in ("train", "dev")
    )
    counts = (scales @ counts).round().astype(int)
    return Records(train, dev, counts, first.masking, first.pairs, tuple(sources))


def splits_of(records: Records, length: int) -> list[Split]:
    """Each set's training rows of that length."""
    sets = [each for _, each in records.sources] or [records]
    return [split for each in sets for split in each.train if split.shape.length == length]


def training_batches(
    splits: Sequence[Split],
    weights: Weights,
    shape: Shape,
    batch_size: int,
    seed: int,
    start: int,
    stop: int,
    rows: np.ndarray,
) -> Iterator[Arrays]:
    """As `stream.training_batches`. `weights.decay_start` counts from the same step 0."""
    fills = np.array([split.fill for split in splits])
    by_row = [weights.shares(splits, is_decay) / fills for is_decay in (False, True)]
    before, after = (np.cumsum(x / x.sum())[:-1].round(9) * _CIRCLE for x in by_row)

    def chosen(steps: np.ndarray) -> np.ndarray:
        """[steps, rows]: the set that each place takes its row from."""
        angles = (steps[:, None] * _GOLDEN + rows * _CIRCLE // batch_size) % _CIRCLE
        both = (np.searchsorted(bounds, angles, side="right") for bounds in (after, before))
        return np.where(steps[:, None] >= weights.decay_start, *both)

    # [sets, rows]: how many rows each place has had from each set.
    taken = np.zeros((len(splits), len(rows)), int)
    for first in range(0, start, _STEPS_AT_ONCE):
        sets = chosen(np.arange(first, min(first + _STEPS_AT_ONCE, start)))
        taken += [(sets == number).sum(0) for number in range(len(splits))]
    oldest = taken.min(1)
    streams = [
        stream.training_batches(split, batch_size, seed, int(first), stop, rows)
        for split, first in zip(splits, oldest, strict=True)
    ]
    # For each set, its batches from the `oldest` that still has a row to give.
    held: list[collections.deque[Arrays]] = [collections.deque() for _ in splits]
    for step in range(start, stop):
        batch, (sets,) = blank_batch(shape, len(rows)), chosen(np.array([step]))
        for number in np.unique(sets):
            own = np.flatnonzero(sets == number)
            ahead = taken[number, own] - oldest[number]
            while len(held[number]) <= ahead.max():
                held[number].append(widened(next(streams[number]), shape))
            for index in np.unique(ahead):
                for key, values in held[number][index].items():
                    batch[key][own[ahead == index]] = values[own[ahead == index]]
            taken[number, own] += 1
            while oldest[number] < taken[number].min():
                held[number].popleft()
                oldest[number] += 1
        yield batch


def widened(batch: Arrays, shape: Shape) -> Arrays:
    """With as many slots for examples and predictions as that shape has."""
    blank = blank_batch(shape, len(batch["token_ids"]))
    for key, values in batch.items():
        blank[key][:, : values.shape[1]] = values
    return blank
