"""The ways in which a classifier takes a text that is longer than its rows."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.data.batching import Batcher
from bert_jax.data.packing import Arrays, Example, Ids, fitted_lengths, join, pad_rows, truncated
from bert_jax.text.tokenizer import Tokenizer

_TEXTS_AT_ONCE = 4096


def fit_texts(
    tokenizer: Tokenizer,
    texts: Sequence[Sequence[str]],
    length: int,
    way: str = "head",
    most_windows: int = 1,
) -> tuple[list[list[Example]], np.ndarray]:
    """Tokenizes texts and pairs. It gives what `fitted` gives, for each of them."""
    windows, is_cut = [], np.zeros(len(texts), bool)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        chunk = texts[start : start + _TEXTS_AT_ONCE]
        distinct = list(dict.fromkeys(itertools.chain(*chunk)))
        ids = dict(zip(distinct, tokenizer.outer_ids(distinct, length * most_windows), strict=True))
        for i, (first, *second) in enumerate(chunk, start):
            pair = ids[second[0]] if second else None
            examples, is_cut[i] = fitted(tokenizer, ids[first], pair, length, way, most_windows)
            windows.append(examples)
    return windows, is_cut


def fitted(
    tokenizer: Tokenizer, a: Ids, b: Ids | None, length: int, way: str, most_windows: int = 1
) -> tuple[list[Example], bool]:
    """One example, or for "windows" several, of `length` tokens at most; and whether any is lost.

    Of a pair, the longer text is the one that is cut into windows.
    """
    sides = [a] if b is None else [a, b]
    sizes = len(a), 0 if b is None else len(b)
    kept = fitted_lengths(*sizes, length - tokenizer.specials(len(sides)))
    if kept == sizes:
        return [join(tokenizer, a, b)], False
    if way == "head":
        return [truncated(tokenizer, a, b, length)[0]], True
    if way == "head_tail":  # A quarter from the start, as in Sun et al. 2019.
        ends = [
            [*x[: n // 4], *x[len(x) - n + n // 4 :]] for x, n in zip(sides, kept, strict=False)
        ]
        return [join(tokenizer, *ends)], True

    longer = int(sizes[1] > sizes[0])
    used = min(sizes[longer], most_windows * kept[longer])
    # Windows of one size, so that a short last one does not count as much as a full one.
    cuts = np.linspace(0, used, -(-used // kept[longer]) + 1).astype(int)
    windows, parts = [], [x[:n] for x, n in zip(sides, kept, strict=False)]
    for start, stop in itertools.pairwise(cuts):
        parts[longer] = sides[longer][start:stop]
        windows.append(join(tokenizer, *parts))
    return windows, used < sizes[longer] or kept[1 - longer] < sizes[1 - longer]


class WindowBatcher(Batcher):
    """Batches of texts, with all their windows, each in whichever row has room for it.

    For each slot, `text_numbers` has that of its text in the batch, from 1, or 0 if it is empty.
    A text is weighted, and has its `example_ids`, at its first window.
    """

    def __init__(
        self,
        windows: Sequence[Example],
        counts: np.ndarray,
        labels: np.ndarray,
        batch_size: int,
        slots: int,
        seed: int,
    ) -> None:
        """`counts` has each text's number of windows, and `labels` its label."""
        super().__init__(windows, np.repeat(labels, counts, 0), batch_size, slots, seed)
        self._firsts = np.cumsum([0, *counts])
        self._texts = np.repeat(np.arange(len(counts)), counts)
        self._most_rows = batch_size * int(counts.max())

    def __len__(self) -> int:
        return len(self._firsts) - 1

    def evaluation(self, among: np.ndarray | None = None) -> Iterator[Arrays]:
        members, size = np.arange(len(self)) if among is None else among, self._batch_size
        texts = np.split(members, range(size, len(members), size))
        each = [self._pack(some) for some in texts]
        height = max(map(len, each))
        return (self._batch(rows, height) for rows in each)

    def _pack(self, indices: np.ndarray) -> list[list[int]]:
        own = [np.arange(self._firsts[i], self._firsts[i + 1]) for i in indices]
        return super()._pack(np.concatenate(own))

    def _batch(self, rows: Sequence[Sequence[int]], size: int) -> Arrays:
        batch = super()._batch(rows, len(rows))
        windows, filled = batch["example_ids"], batch["example_weights"] > 0
        texts = self._texts[windows].astype(np.int32)
        numbers = np.searchsorted(np.unique(texts[filled]), texts) + 1
        batch["example_weights"] *= windows == self._firsts[texts]
        more = {"example_ids": texts, "text_numbers": (numbers * filled).astype(np.int32)}
        return pad_rows(batch | more, size)
