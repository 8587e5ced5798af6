"""Hashes of a text's runs of words, in any script. Texts that are alike share most of them."""

import functools
import sys
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex

_SEPARATOR, _LETTER, _IDEOGRAPH, _UNSPACED = range(4)
_SCRIPTS = {
    _LETTER: r"[\p{L}\p{M}\p{N}]+",
    _UNSPACED: r"[\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]+",
    _IDEOGRAPH: r"\p{Han}+",
}
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@functools.cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """For each code point, its kind and a random number."""
    every = (
        np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    )
    kinds = np.full(len(every), _SEPARATOR, np.uint8)
    for kind, pattern in _SCRIPTS.items():
        for run in regex.finditer(pattern, every):
            kinds[slice(*run.span())] = kind
    return kinds, np.random.RandomState(0).randint(2**32, size=len(every), dtype=np.uint32) | 1


def words(texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """A hash for each word of all the texts, and where each text's begin, and the last one's end.

    Case, punctuation, spacing and Unicode form make no difference. Each Chinese character is a
    word. Thai and kana are cut after about every fourth letter, at places that the letters decide.
    """
    plain = [f" {unicodedata.normalize('NFKC', text).lower()}" for text in texts]
    points = np.frombuffer(f"{''.join(plain)} ".encode("utf-32-le", "surrogatepass"), "<u4")
    kind_of, number_of = _tables()
    kinds, numbers = kind_of.take(points), number_of.take(points)
    numbers[kinds == _SEPARATOR] = 1
    # A word is the sum of a number for each letter and the one before it.
    pairs = numbers[1:] * (numbers[:-1] + 2)
    kinds, before = kinds[1:], kinds[:-1]
    pairs[kinds == _SEPARATOR] = 0
    is_start = (kinds != before) & (kinds != _SEPARATOR)
    if kinds.max(initial=0) > _LETTER:
        is_start |= (kinds == _IDEOGRAPH) | (kinds == _UNSPACED) & (pairs < 2**30)
        is_unspaced = kinds > _LETTER  # A line break or a space there parts no words.
        pairs[is_unspaced & is_start] = numbers[1:][is_unspaced & is_start]
    starts = np.flatnonzero(is_start)
    bounds = np.searchsorted(starts, np.cumsum([0, *map(len, plain)]))
    hashes = np.add.reduceat(pairs, starts, dtype=np.uint32) if len(starts) else pairs[:0]
    return hashes.astype(np.uint64), bounds


def runs(hashes: np.ndarray, size: int) -> np.ndarray:
    """A hash for each run of so many words."""
    count = max(len(hashes) - size + 1, 0)
    found = np.zeros(count, np.uint64)
    for start in range(size):
        found += hashes[start : start + count]
        found *= _MULTIPLIER
    return found ^ found >> np.uint64(29)
