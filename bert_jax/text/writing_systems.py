"""Where BERT's rules, which were made for English, do not suit another script."""

import functools
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np

from bert_jax.text.tokenizer import UNSPACED, Tokenizer
from bert_jax.text.wordpiece import WordPiece

# Lines of the summary of `prepare`.
STRIPPED = "dropped: vowel signs and tone marks, which the vocabulary strips as accents"
RUNS = "dropped: characters in runs without a space, each too long to be more than [UNK]"

_MUCH = 0.005
_HAN = re.compile("[\u3400-\u9fff]")

_log = logging.getLogger(__name__)


@functools.cache
def _marks() -> re.Pattern[str]:
    """Marks that spell a word, as in Hindi, Thai and kana, and the three of Vietnamese alone."""
    # The accents of Europe, the optional vowels of Hebrew and Arabic, and marks for symbols.
    optional = re.compile("[\u0300-\u036f\u0483-\u06ff\u20d0-\u20ff\ufe00-\ufe2f]")
    every = (chr(i) for i in range(0x20000))
    own = (c for c in every if unicodedata.category(c) == "Mn" and not optional.match(c))
    return re.compile(f"[{''.join(own)}\u031b\u0309\u0323]")


def count_marks(text: str) -> int:
    return 0 if text.isascii() else len(_marks().findall(unicodedata.normalize("NFD", text)))


def needs_marks(words: Mapping[str, int]) -> bool:
    """Whether stripping accents would make different words of this text the same."""
    marks = sum(count * count_marks(word) for word, count in words.items())
    return marks > _MUCH * sum(count * len(word) for word, count in words.items())


def losses(texts: Sequence[str], tokenizer: Tokenizer) -> dict[str, int]:
    """What the tokenizer will lose of them, for the summary."""
    texts, found = [text for text in texts if not text.isascii()], {}
    if tokenizer.drops_marks:
        found[STRIPPED] = sum(map(count_marks, texts))
    if isinstance(tokenizer, WordPiece):
        run = re.compile(f"{UNSPACED.pattern}{{{201 if tokenizer.as_original else 101},}}")
        found[RUNS] = sum(len(each) for text in texts for each in run.findall(text))
    return found


def warn_of_losses(summary: Mapping[str, float]) -> None:
    much = _MUCH * summary.get("training tokens", 0)
    if summary.get(STRIPPED, 0) > much:
        _log.warning(
            "The vocabulary strips accents, and with them marks that this text's words are spelt "
            "with. Use a cased vocabulary, or one from bert-jax vocab, which keeps them."
        )
    if summary.get(RUNS, 0) > much:
        _log.warning(
            "Long runs of text without a space became [UNK]. Put spaces between the words first, "
            "or use a sentencepiece vocabulary, such as XLM-R's."
        )


def warn_of_unspaced_words(tokenizer: Tokenizer, token_counts: np.ndarray) -> None:
    """For masks of whole words or spans, which know a word only by its pieces."""
    common = np.flatnonzero(token_counts[: len(tokenizer)]).tolist()
    shown = [tokenizer.spelling(i) for i in common]
    for script, effect in (
        (_HAN, "single Chinese characters"),
        (UNSPACED, "all that stands between two spaces"),
    ):
        own = [i for i, token in zip(common, shown, strict=True) if script.search(token)]
        if token_counts[own].sum() > 0.1 * token_counts.sum():
            _log.warning(
                "--whole-word, data.whole_word and data.mask_spans do not know the words of a "
                "script without spaces. In this text they take %s for a word.",
                effect,
            )
