"""BM25, by bm25s with Lucene's formula and Snowball's stemmers."""

import contextlib
import functools
import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np
import regex
import Stemmer

from bert_jax.errors import UserError
from bert_jax.runtime import process
from bert_jax.scoring.nearest import Hits

# A letter with its marks, of a script whose words are not set apart, or in Korean not from their
# particles. As in Lucene, such text is searched by each two neighbours.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_LETTER = regex.compile(r"\X")
_WORD = regex.compile(
    rf"((?:[{_UNSPACED}&&\w]\p{{M}}*)+)|[\w--{_UNSPACED}]{{2,}}"
    # A letter alone is a word too, but not the s of "cat's" or the l of "l'eau".
    rf"|(?<!\w['’])\w(?!['’]\w)",
    regex.VERSION1,
)
_HAN = regex.compile(r"\p{Han}")
# Nobody types these in a query: invisible characters, the vowel points of Arabic and Hebrew, and
# the dot that lowering a Turkish İ leaves.
_OPTIONAL = regex.compile(
    r"[\p{Cf}--\u200b]|[\u0640\u064b-\u065f\u0670]|[\p{Hebrew}&&\p{Mn}]|(?<=i)\u0307",
    regex.VERSION1,
)
_SIMPLE_WORD = (
    "[\u3040-\u30ff\u3400-\u9fff]|(?:[^\\W\u3040-\u30ff\u3400-\u9fff]|"
    "[\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0981-\u0df3]){2,}"
)


def words_of(text: str, is_query: bool) -> list[str]:
    """In one Unicode form and one case. A document has single letters for a query of just one."""
    words, text = [], unicodedata.normalize("NFKC", text).casefold().replace("_", " ")
    for word in _WORD.finditer(_OPTIONAL.sub("", text)):
        if not word[1]:
            words.append(word[0])
            continue
        letters = _LETTER.findall(word[0])
        words += map("".join, itertools.pairwise(letters))
        words += [x for x in letters if len(letters) == 1 or not is_query or _HAN.match(x)]
    return words


def count_words(texts: Sequence[str]) -> list[int]:
    return [len(words_of(text, is_query=True)) for text in texts]


class BM25:
    def __init__(self, documents: Sequence[str], language: str, simple: bool = False) -> None:
        """`language` is a code such as "en", or "none" for neither stemming nor stop words.

        Stored runs find their negatives again by `simple`, so that must stay as it is.
        """
        import bm25s  # It starts JAX's devices.

        self._stemmer, self._size = stemmer_of(language), len(documents)
        self._simple = simple
        self._stopwords: str | list[str] = []
        with contextlib.suppress(ValueError):  # It has lists for fewer languages.
            bm25s.tokenize("", stopwords=language, show_progress=False)
            self._stopwords = language
        terms = self._terms(documents, is_query=False)
        self._index = bm25s.BM25() if any(terms) else None
        if self._index:
            with process.quiet_logger("bm25s"):
                self._index.index(terms, show_progress=False)
        self.scores = functools.lru_cache(maxsize=1)(self._scores)

    def _terms(self, texts: Sequence[str], is_query: bool) -> list[list[str]]:
        import bm25s

        return bm25s.tokenize(
            [text if self._simple else " ".join(words_of(text, is_query)) for text in texts],
            token_pattern=_SIMPLE_WORD if self._simple else r"\S+",
            stopwords=self._stopwords,
            stemmer=self._stemmer,
            return_ids=False,
            show_progress=False,
        )

    def _scores(self, query: str) -> np.ndarray:
        (terms,) = self._terms([query], is_query=True)
        if self._index and (known := self._index.get_tokens_ids(terms)):
            return self._index.get_scores(known)
        return np.zeros(self._size, np.float32)

    def search(
        self,
        queries: Sequence[str],
        count: int,
        below: np.ndarray | None = None,
        barred: np.ndarray | None = None,
    ) -> Hits:
        """As `nearest`, among the documents that have a word of the query."""
        indices = np.zeros((len(queries), min(count, self._size)), np.int32)
        best = np.full(indices.shape, -np.inf, np.float32)
        for i, query in enumerate(queries):
            scores = self.scores(query)
            matches = (scores > 0) | self._simple
            if below is not None:
                matches &= scores < below[i]
            some = np.flatnonzero(matches if barred is None else matches & ~barred)
            if len(some) > count:
                some = some[scores[some] >= np.partition(scores[some], -count)[-count]]
            some = some[np.argsort(-scores[some], kind="stable")[:count]]
            indices[i, : len(some)], best[i, : len(some)] = some, scores[some]
        return indices, best


def stemmer_of(language: str) -> Stemmer.Stemmer | None:
    try:
        return None if language == "none" else Stemmer.Stemmer(language)
    except KeyError:
        raise UserError(
            f"BM25 has no stemmer for the language {language!r}. Give none, or the code or name of "
            f"one of: {', '.join(Stemmer.algorithms())}."
        ) from None
