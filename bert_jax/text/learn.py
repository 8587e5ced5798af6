"""Learns a WordPiece vocabulary with sentencepiece's BPE."""

import collections
import io
import logging
from collections.abc import Callable, Iterable, Iterator

import sentencepiece

from bert_jax.errors import UserError
from bert_jax.text import writing_systems
from bert_jax.text.tokenizer import UNSPACED
from bert_jax.text.word_counts import check_size, mixed_counts, too_few_pieces
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece

_MAX_WORD_CHARACTERS = 50
_CHARACTER_COVERAGE = 0.9999
_WORD_START = "▁"

_log = logging.getLogger(__name__)


def learn_wordpiece(texts: Iterable[str], size: int, lowercase: bool = True) -> WordPiece:
    """A tokenizer of exactly `size` tokens: the special ones, the characters, then the merges."""
    return learn_mixture([texts], lambda _, words: words, size, lowercase)


def learn_mixture(
    sources: Iterable[Iterable[str]],
    weight: Callable[[int, float], float],
    size: int,
    lowercase: bool = True,
    strip_accents: bool | None = None,
) -> WordPiece:
    """Each source counts by the `weight` of its number and its count of words.

    Unless `strip_accents` says, lowercasing strips them, if the text's words can do without.
    """
    check_size(size)
    splitter = WordPiece(SPECIAL_TOKENS, lowercase, False)

    def split(text: str) -> Iterator[str]:
        """BERT's own words, so that no piece crosses a boundary that BERT would cut."""
        for word in splitter.words(text):
            # In a script without spaces it is a whole phrase, all of which counts.
            end = len(word) if UNSPACED.search(word) else 1
            for start in range(0, end, _MAX_WORD_CHARACTERS):
                yield word[start : start + _MAX_WORD_CHARACTERS]

    words = mixed_counts(sources, weight, split)
    if (
        strip_accents is None
        and (strip_accents := lowercase)
        and writing_systems.needs_marks(words)
    ):
        strip_accents = False
        _log.info(
            "The words are spelt with marks such as vowel signs, so accents are not stripped."
        )
    if strip_accents:
        words = _stripped(words)
    vocab = dict.fromkeys([*SPECIAL_TOKENS, *_alphabet(words)])
    if len(vocab) > size:
        raise UserError(
            f"The text's characters alone need {len(vocab)} tokens. Raise --size above that."
        )
    vocab |= dict.fromkeys(_merges(words, size + len(vocab)))
    if len(vocab) < size:
        raise too_few_pieces(len(vocab))
    return WordPiece(list(vocab)[:size], lowercase, strip_accents)


def _stripped(words: collections.Counter[str]) -> collections.Counter[str]:
    splitter, found = WordPiece(SPECIAL_TOKENS, False, True), collections.Counter[str]()
    for word, count in words.items():
        for part in [word] if word.isascii() else splitter.words(word):
            found[part] += count
    return found


def _alphabet(words: collections.Counter[str]) -> list[str]:
    """All but the rarest characters, so that a new word seldom becomes [UNK]."""
    counts: collections.Counter[str] = collections.Counter()
    inside: set[str] = set()
    for word, count in words.items():
        for character in word:
            counts[character] += count
        if len(word) > 1:
            inside.update(word)
    alphabet = []
    uncovered, total = counts.total(), counts.total()
    for character, count in counts.most_common():
        if character.isascii() or uncovered > (1 - _CHARACTER_COVERAGE) * total:
            alphabet += [character, f"##{character}"] if character in inside else [character]
        uncovered -= count
    return sorted(alphabet, key=lambda piece: (len(piece), piece))


def _merges(words: collections.Counter[str], size: int) -> list[str]:
    """BPE's merged pieces in WordPiece's spelling, the most useful first."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in sorted(words.items())),
        input_format="tsv",
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        hard_vocab_limit=False,
        character_coverage=_CHARACTER_COVERAGE,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    learnt = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    pieces = [
        learnt.id_to_piece(i)
        for i in range(learnt.get_piece_size())
        if not (learnt.is_control(i) or learnt.is_unknown(i))
    ]
    return [p[1:] if p.startswith(_WORD_START) else f"##{p}" for p in pieces if len(p) > 1]
