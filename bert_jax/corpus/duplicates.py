"""Finds near-duplicates by MinHash (Broder 1997), over runs of five words.

The share of two signatures' numbers that agree estimates the texts' Jaccard similarity. Only texts
that agree in a whole band of those numbers are compared.
"""

import zlib
from collections.abc import Callable, Sequence

import numpy as np
import rensa

from bert_jax.corpus import shingles

HASHES = 128
_WORDS_IN_SHINGLE = 5
# A pair shares a band in 99.99% of cases at a similarity of 0.9, and in 61% at 0.7.
BANDS, _SIMILAR = 16, 0.7
# Training loses a little more, so that it has nothing like a held-out document.
_HELD_OUT_BANDS, _SIMILAR_TO_HELD_OUT = 32, 0.5
# Of the texts that share a band, each is compared with so many of the first.
_LEADERS = 8
_PAIRS_AT_ONCE = 2**16
_FACTORS = np.random.RandomState(0).randint(2**64, size=HASHES // 4, dtype=np.uint64) | np.uint64(1)


def signatures(texts: Sequence[str]) -> np.ndarray:
    """[texts, HASHES] of uint16."""
    words, bounds = shingles.words(texts)
    runs, each = shingles.runs(words, _WORDS_IN_SHINGLE), []
    for text, start, end in zip(texts, bounds[:-1], bounds[1:], strict=True):
        if end - start >= _WORDS_IN_SHINGLE:
            each.append(runs[start : end - _WORDS_IN_SHINGLE + 1])
        elif end > start:
            each.append(shingles.runs(words[start:end], end - start))
        else:
            each.append(np.array([zlib.crc32(text.encode())], np.uint64))
    if not each:
        return np.zeros((0, HASHES), np.uint16)
    offsets = np.cumsum([0, *map(len, each)], dtype=np.uint64)
    matrix = rensa.RMinHash.digest_matrix_from_flat_token_hashes(
        np.concatenate(each), offsets, HASHES, 0
    )
    return np.array(matrix.to_rows()).astype(np.uint16)


def bands(some: np.ndarray, count: int = BANDS) -> np.ndarray:
    """[signatures, count]: a key for each band. No two bands of a signature have the same."""
    numbers = np.ascontiguousarray(some).view(np.uint64).reshape(-1, count, len(_FACTORS) // count)
    keys = (numbers * _FACTORS.reshape(count, -1)).sum(-1)
    return keys ^ keys >> np.uint64(32)


def later_copies(
    keys: np.ndarray, ranks: np.ndarray, signatures_at: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The indices of the entries that are like one with the same key and a lower rank."""
    order = np.lexsort([ranks, keys])
    is_first = np.concatenate([[True], keys[order][1:] != keys[order][:-1]])[: len(keys)]
    waiting = np.flatnonzero(~is_first)
    leaders = np.maximum.accumulate(np.arange(len(keys)) * is_first)[waiting]
    copies = [order[:0]]
    for _ in range(_LEADERS):
        is_copy = np.zeros(len(waiting), bool)
        for some in (slice(i, i + _PAIRS_AT_ONCE) for i in range(0, len(waiting), _PAIRS_AT_ONCE)):
            agree = signatures_at(order[waiting[some]]) == signatures_at(order[leaders[some]])
            is_copy[some] = agree.mean(1) >= _SIMILAR
        copies.append(order[waiting[is_copy]])
        is_left = ~is_copy & (leaders + 1 < waiting)
        waiting, leaders = waiting[is_left], leaders[is_left] + 1
    return np.concatenate(copies)


class HeldOut:
    """The signatures of the held-out documents."""

    def __init__(self, held: Sequence[np.ndarray]) -> None:
        self._signatures = np.array(held, np.uint16).reshape(-1, HASHES)
        keys = bands(self._signatures, _HELD_OUT_BANDS).ravel()
        self._order = np.argsort(keys)
        self._keys = keys[self._order]

    def resembles(self, signature: np.ndarray) -> bool:
        keys = bands(signature[None], _HELD_OUT_BANDS).ravel()
        first, last = self._keys.searchsorted(keys), self._keys.searchsorted(keys, "right")
        if (first == last).all():
            return False
        owners = np.concatenate([self._order[a:b] for a, b in zip(first, last, strict=True)])
        agree = self._signatures[np.unique(owners // _HELD_OUT_BANDS)] == signature
        return bool(agree.mean(1).max() >= _SIMILAR_TO_HELD_OUT)
