"""BM25, by bm25s with Lucene's formula and Snowball's stemmers."""

import contextlib
from collections.abc import Sequence

import numpy as np
import Stemmer

from bert_jax.errors import UserError
from bert_jax.runtime import process
from bert_jax.scoring.nearest import Hits

# Chinese and Japanese have no spaces, so there each character is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Python's \w leaves out accents, and the vowel signs of Arabic, Hebrew and India's scripts.
_MARKS = "\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0df3"
_WORD = rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_MARKS}]){{2,}}"


class BM25:
    def __init__(self, documents: Sequence[str], language: str) -> None:
        """`language` is a code such as "en", or "none" for neither stemming nor stop words."""
        import bm25s  # It starts JAX's devices.

        self._stemmer, self._size = stemmer_of(language), len(documents)
        self._stopwords: str | list[str] = []
        with contextlib.suppress(ValueError):  # It has lists for fewer languages.
            bm25s.tokenize("", stopwords=language, show_progress=False)
            self._stopwords = language
        words = self._words(documents)
        self._index = bm25s.BM25() if any(words) else None
        if self._index:
            with process.quiet_logger("bm25s"):
                self._index.index(words, show_progress=False)

    def _words(self, texts: Sequence[str]) -> list[list[str]]:
        import bm25s

        return bm25s.tokenize(
            list(texts),
            token_pattern=_WORD,
            stopwords=self._stopwords,
            stemmer=self._stemmer,
            return_ids=False,
            show_progress=False,
        )

    def scores(self, query: str) -> np.ndarray:
        (words,) = self._words([query])
        if self._index and (known := self._index.get_tokens_ids(words)):
            return self._index.get_scores(known)
        return np.zeros(self._size, np.float32)

    def search(self, queries: Sequence[str], count: int, below: np.ndarray | None = None) -> Hits:
        """As `nearest`."""
        count = min(count, self._size)
        indices = np.zeros((len(queries), count), np.int32)
        best = np.zeros(indices.shape, np.float32)
        for i, query in enumerate(queries):
            scores = self.scores(query)
            scores = scores if below is None else np.where(scores < below[i], scores, -np.inf)
            some = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
            indices[i] = some[np.argsort(-scores[some], kind="stable")[:count]]
            best[i] = scores[indices[i]]
        return indices, best


def stemmer_of(language: str) -> Stemmer.Stemmer | None:
    try:
        return None if language == "none" else Stemmer.Stemmer(language)
    except KeyError:
        raise UserError(
            f"BM25 has no stemmer for the language {language!r}. Give none, or the code or name of "
            f"one of: {', '.join(Stemmer.algorithms())}."
        ) from None
