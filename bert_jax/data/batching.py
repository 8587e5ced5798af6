"""Batches of labelled examples that are held in memory, packed into few shapes."""

import functools
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.data.packing import Example, lay_out, pack, pad_rows, row_length

_SAMPLED_BATCHES, _SAMPLED_EXAMPLES = 256, 2**16
_MOST_SIZES = 5


def few_sizes(needed: np.ndarray, top: int, compile_cost: float) -> list[int]:
    """The sizes to pad to, rising to `top`. Each lowers the mean by more than `compile_cost`."""

    def mean(sizes: list[int]) -> float:
        return np.take(sizes, np.searchsorted(sizes, needed)).mean()

    sizes = [top]
    while len(sizes) < _MOST_SIZES:
        more = min((sorted({*sizes, size}) for size in np.unique(needed).tolist()), key=mean)
        if mean(sizes) - mean(more) <= compile_cost:
            break
        sizes = more
    return sizes


class Batcher:
    """Draws the same examples for a step whether or not it packs them, and on any mesh."""

    def __init__(
        self,
        examples: Sequence[Example],
        labels: np.ndarray,
        batch_size: int,
        slots: int,
        seed: int = 0,
        group: int = 1,
    ) -> None:
        """`labels` has an entry for each example, and a row holds `slots` examples at most.

        Each run of `group` examples, such as a question's choices, counts as one and shares a row.
        """
        self._examples, self._labels = examples, labels
        self._batch_size, self._seed, self._group = batch_size, seed, group
        self._most_rows = batch_size
        self._lengths = np.array([len(e.ids) for e in examples]).reshape(-1, group).sum(1)
        self._row_length = row_length(int(self._lengths.max()))
        self._slots = min(slots, batch_size, self._row_length // int(self._lengths.min()))

    def __len__(self) -> int:
        return len(self._lengths)

    def fingerprint(self) -> str:
        digest = hashlib.sha256(np.ascontiguousarray(self._labels).data)
        for example in self._examples:
            digest.update(example.ids.tobytes())
        return digest.hexdigest()

    def sample(self) -> dict[str, np.ndarray]:
        return self._batch([[0]], 1)

    def largest(self) -> dict[str, np.ndarray]:
        """A batch with as many rows as nearly any of training needs."""
        return pad_rows(self.sample(), self._row_counts(math.inf)[-1])

    def training(
        self, start: int, compile_cost: float = 0, among: np.ndarray | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Endless batches from a step on. Epochs run into each other, so every batch is full.

        Each further number of rows must be compiled, and so save `compile_cost` tokens in a step.
        With `among`, it draws only those examples, in batches of the same shapes.
        """
        sizes = self._row_counts(compile_cost)
        for indices in self._draws(start, among):
            rows = self._pack(indices)
            while sizes[-1] < len(rows):
                # In small steps, since the memory is known to suffice only for the height before.
                sizes.append(min(sizes[-1] + sizes[-1] // 8 + 1, self._most_rows))
            size = next(size for size in sizes if size >= len(rows))
            yield self._training_batch(indices, rows, size)

    def evaluation(self, among: np.ndarray | None = None) -> Iterator[dict[str, np.ndarray]]:
        """Every example once, in batches of one shape: about that of a training batch."""
        rows = self._pack(np.arange(len(self)))
        size = -(-len(rows) * min(self._batch_size, len(self)) // len(self))
        rows = rows if among is None else self._pack(among)
        for start in range(0, len(rows), size):
            yield self._batch(rows[start : start + size], size)

    def _draws(self, start: int, among: np.ndarray | None = None) -> Iterator[np.ndarray]:
        members = np.arange(len(self)) if among is None else among
        count = len(members)

        @functools.lru_cache(maxsize=2)
        def order(epoch: int) -> np.ndarray:
            return members[np.random.RandomState([self._seed, epoch]).permutation(count)]

        for step in itertools.count(start):
            seen = range(step * self._batch_size, (step + 1) * self._batch_size)
            yield np.array([order(i // count)[i % count] for i in seen])

    def _row_counts(self, compile_cost: float) -> list[int]:
        """The row counts to compile: one that nearly always fits, and the best below it."""
        count = min(_SAMPLED_BATCHES, max(8, _SAMPLED_EXAMPLES // self._batch_size))
        sample = itertools.islice(self._draws(0), count)
        needed = np.array([len(self._pack(indices)) for indices in sample])
        top = min(int(needed.max()) + 1, self._most_rows)
        return few_sizes(needed, top, compile_cost / self._row_length)

    def _pack(self, indices: np.ndarray) -> list[list[int]]:
        rows = pack(self._lengths[indices].tolist(), self._row_length, self._slots)
        return [indices[row].tolist() for row in rows]

    def _training_batch(
        self, indices: np.ndarray, rows: Sequence[Sequence[int]], size: int
    ) -> dict[str, np.ndarray]:
        return self._batch(rows, size)

    def _batch(self, rows: Sequence[Sequence[int]], size: int) -> dict[str, np.ndarray]:
        members = [[i * self._group + k for i in row for k in range(self._group)] for row in rows]
        batch = lay_out(self._examples, members, self._row_length, self._slots * self._group)
        # A group is weighted, and counted, at its first member.
        batch["example_weights"][:, np.arange(self._slots * self._group) % self._group > 0] = 0
        return pad_rows(batch | {"labels": self._labels[batch["example_ids"]]}, size)
