"""Batches for search, in which an example is a list of texts, such as a query and its documents.

A batch holds each distinct text once, in whichever row has room for it, and numbers them from 1.
"""

import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bert_jax.data.batching import Batcher
from bert_jax.data.packing import Arrays, Example, pad_rows

_MOST_SLOTS = 64


@dataclasses.dataclass(frozen=True)
class Lists:
    texts: Sequence[Example]
    # For each text, the number of its prompt.
    prompts: np.ndarray
    # [examples, K] indices of texts, with -1 where a list is shorter.
    members: np.ndarray
    # [examples, K] numbers: a label or a teacher's score for each member.
    labels: np.ndarray
    # For each text as a query, the texts that must not be its negatives.
    known: Sequence[Sequence[int]] = ()


def slots_for(texts: Sequence[Example]) -> int:
    """Enough to fill a row with the shorter texts. Each slot costs a vector."""
    lengths = [len(text.ids) for text in texts]
    return min(_MOST_SLOTS, math.ceil(max(lengths) / np.percentile(lengths, 10)) + 1)


class ListBatcher(Batcher):
    """Beside each slot's `numbers` and `prompts`, a batch has arrays that go by example.

    Those are `members` and `known`, as numbers with 0 for none, `labels` and `example_weights`.
    They are folded to have the rows first, like all else, and `unfolded` gives them back.
    """

    def __init__(self, lists: Lists, batch_size: int, seed: int, pack: bool = True) -> None:
        slots, width = slots_for(lists.texts) if pack else 1, lists.members.shape[1]
        super().__init__(lists.texts, lists.prompts, batch_size * width, slots, seed)
        self._lists, self._batch_size = lists, batch_size
        self._most_known = min(max(map(len, lists.known), default=0), batch_size * width)

    def __len__(self) -> int:
        return len(self._lists.members)

    def fingerprint(self) -> str:
        own = self._lists.members.tobytes() + self._lists.labels.tobytes()
        return hashlib.sha256(super().fingerprint().encode() + own).hexdigest()

    def sample(self) -> Arrays:
        return self._training_batch(first := np.zeros(1, int), rows := self._pack(first), len(rows))

    def _pack(self, indices: np.ndarray) -> list[list[int]]:
        members = self._lists.members[indices]
        return super()._pack(np.unique(members[members >= 0]))

    def _training_batch(
        self, indices: np.ndarray, rows: Sequence[Sequence[int]], size: int
    ) -> Arrays:
        batch, members = self._batch(rows, len(rows)), self._lists.members[indices]
        number_of = {text: n for n, text in enumerate((i for row in rows for i in row), 1)}
        filled = batch["example_weights"] > 0
        batch["numbers"] = (np.cumsum(filled).reshape(filled.shape) * filled).astype(np.int32)
        batch["prompts"] = batch.pop("labels")
        known = np.zeros((len(indices), self._most_known or 1), np.int32)
        for own, query in zip(known, members[:, 0], strict=True) if self._most_known else ():
            present = [number_of[text] for text in self._lists.known[query] if text in number_of]
            own[: len(present)] = present
        by_example = {
            "members": np.array([[number_of.get(i, 0) for i in own] for own in members.tolist()]),
            "known": known,
            "labels": self._lists.labels[indices],
            "example_weights": np.ones(len(indices), np.float32),
        }
        by_example["members"] = by_example["members"].astype(np.int32)
        return pad_rows(batch, size) | {k: _folded(v, size) for k, v in by_example.items()}


def _folded(values: np.ndarray, rows: int) -> np.ndarray:
    in_row = -(-len(values) // rows)
    folded = np.zeros((rows * in_row, *values.shape[1:]), values.dtype)
    folded[: len(values)] = values
    return folded.reshape(rows, in_row, *values.shape[1:])


def unfolded(values: Any, batch_size: int) -> Any:
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])[:batch_size]
