"""Windows over a document's words, in which every word is tagged exactly once (section 5.3)."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bert_jax.data.packing import Example, join
from bert_jax.text.tokenizer import Tokenizer


def word_windows(
    tokenizer: Tokenizer, sentences: Sequence[Sequence[list[int]]], max_length: int, context: int
) -> Iterator[tuple[Example, np.ndarray]]:
    """Gives each window with the places of the first pieces of the words that it tags.

    `sentences` holds the pieces of each word. A window tags whole sentences, and shows `context`
    tokens of the document on either side. With 0 it shows one sentence alone. A sentence that is
    too long for a window is split between words.
    """
    room = max_length - 2
    core = room - 2 * context
    # A word that cleans to nothing still needs a place for its tag.
    words = [pieces[:core] or [tokenizer.unk_id] for sentence in sentences for pieces in sentence]
    ids = list(itertools.chain.from_iterable(words))
    starts = np.cumsum([0, *map(len, words)])
    sentence_ends = np.cumsum([len(sentence) for sentence in sentences])

    first = 0
    while first < len(words):
        reach = int(np.searchsorted(starts, starts[first] + core, side="right")) - 1
        if starts[-1] <= room:
            reach = len(words)
        low, high = np.searchsorted(sentence_ends, [first, reach], side="right")
        stop = reach if low == high else int(sentence_ends[high - 1 if context else low])
        left = max(0, starts[first] - context)
        yield join(tokenizer, ids[left : starts[stop] + context]), starts[first:stop] - left + 1
        first = stop
