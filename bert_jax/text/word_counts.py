"""The words that a vocabulary is learnt from, counted in bounded memory."""

import collections
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from bert_jax.errors import UserError

MAX_SIZE = 1_000_000
# The rarest words are forgotten, and spellings are normalised in batches.
_MAX_WORDS = 500_000
_MAX_SPELLING_CHARACTERS = 4_000_000

# From what lies between two spaces to its normalised words. One that starts a line has the newline.
Splitter = Callable[[str], Iterable[str]]


def check_size(size: int) -> None:
    if not 0 < size <= MAX_SIZE:
        raise UserError(f"--size is {size}. It must be between 1 and {MAX_SIZE:,}.")


def too_few_pieces(count: int) -> UserError:
    return UserError(f"The text has only {count} distinct pieces. Lower --size, or give more text.")


def mixed_counts(
    sources: Iterable[Iterable[str]], weight: Callable[[int, float], float], split: Splitter
) -> collections.Counter[str]:
    """Each source counts by the `weight` of its number and its count of words."""
    shares: dict[str, float] = {}
    all_words = all_weights = 0.0
    for number, texts in enumerate(sources):
        counts = _count_words(texts, split)
        if total := counts.total():
            its_weight = weight(number, total)
            for word, count in counts.items():
                shares[word] = shares.get(word, 0) + count * its_weight / total
            shares = _commonest(shares)
            all_words, all_weights = all_words + total, all_weights + its_weight
    words = collections.Counter(
        {word: max(1, round(share * all_words / all_weights)) for word, share in shares.items()}
    )
    if not words:
        raise UserError("The input has no words to learn a vocabulary from.")
    return words


def _count_words(texts: Iterable[str], split: Splitter) -> collections.Counter[str]:
    words: collections.Counter[str] = collections.Counter()
    for spellings in _count_spellings(texts):  # Normalising is slow, so each has it once.
        for text, count in spellings.items():
            for word in split(text):
                words[word] += count
        if len(words) > 2 * _MAX_WORDS:
            words = collections.Counter(_commonest(words))
    return words


def _count_spellings(texts: Iterable[str]) -> Iterator[collections.Counter[str]]:
    spellings: collections.Counter[str] = collections.Counter()
    held = 0
    for text in texts:
        before = len(spellings)
        spellings.update(filter(None, text.replace("\n", " \n").split(" ")))
        held += sum(map(len, itertools.islice(reversed(spellings), len(spellings) - before)))
        if held > _MAX_SPELLING_CHARACTERS:
            yield spellings
            spellings, held = collections.Counter(), 0
    yield spellings


def _commonest(counts: Mapping[str, Any]) -> dict[str, Any]:
    return dict(heapq.nlargest(_MAX_WORDS, counts.items(), key=lambda item: item[1]))
