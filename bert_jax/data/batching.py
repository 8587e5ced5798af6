"""Batches of labelled examples that are held in memory, packed into few shapes."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.data.packing import Example, lay_out, pack, pad_rows, round_up

_SAMPLED_BATCHES = 256


class Batcher:
    """Draws the same examples for a step whether or not it packs them, and on any mesh."""

    def __init__(
        self,
        examples: Sequence[Example],
        labels: np.ndarray,
        batch_size: int,
        packed: bool = True,
        seed: int = 0,
    ) -> None:
        self._examples, self._labels = examples, labels
        self._batch_size, self._seed = batch_size, seed
        self._lengths = np.array([len(example.ids) for example in examples])
        self._row_length = round_up(int(self._lengths.max()), 16)
        most = self._row_length // int(self._lengths.min())
        self._slots = min(batch_size, most) if packed else 1

    def training(self, start: int) -> Iterator[dict[str, np.ndarray]]:
        """Endless batches from a step on. Epochs run into each other, so every batch is full."""
        sizes = self._row_counts()
        for indices in self._draws(start):
            rows = self._pack(indices)
            while sizes[-1] < len(rows):
                sizes.append(min(2 * sizes[-1], self._batch_size))
            yield self._batch(rows, next(size for size in sizes if size >= len(rows)))

    def evaluation(self) -> Iterator[dict[str, np.ndarray]]:
        """Every example once, in batches of one shape that hold about a training batch."""
        rows = self._pack(np.arange(len(self._examples)))
        size = -(-len(rows) * self._batch_size // max(len(self._examples), self._batch_size))
        for start in range(0, len(rows), size):
            yield self._batch(rows[start : start + size], size)

    def _draws(self, start: int) -> Iterator[np.ndarray]:
        count = len(self._examples)

        @functools.lru_cache(maxsize=2)
        def order(epoch: int) -> np.ndarray:
            return np.random.RandomState([self._seed, epoch]).permutation(count)

        for step in itertools.count(start):
            seen = range(step * self._batch_size, (step + 1) * self._batch_size)
            yield np.array([order(i // count)[i % count] for i in seen])

    def _row_counts(self) -> list[int]:
        """The two batch heights to compile: one that nearly always fits, and the best below it."""
        sample = itertools.islice(self._draws(0), _SAMPLED_BATCHES)
        needed = np.array([len(self._pack(indices)) for indices in sample])
        top = min(int(needed.max()) + 1, self._batch_size)
        usual = min(np.unique(needed), key=lambda size: np.where(needed <= size, size, top).sum())
        return sorted({int(usual), top})

    def _pack(self, indices: np.ndarray) -> list[list[int]]:
        rows = pack(self._lengths[indices].tolist(), self._row_length, self._slots)
        return [indices[row].tolist() for row in rows]

    def _batch(self, rows: Sequence[Sequence[int]], size: int) -> dict[str, np.ndarray]:
        batch = lay_out(self._examples, rows, self._row_length, self._slots)
        return pad_rows(batch | {"labels": self._labels[batch["example_ids"]]}, size)
