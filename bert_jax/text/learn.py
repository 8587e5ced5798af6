"""Learns a WordPiece vocabulary with sentencepiece's BPE."""

import collections
import io
from collections.abc import Iterable

import sentencepiece

from bert_jax.errors import UserError
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece

MAX_SIZE = 1_000_000
_MAX_WORDS = 2_000_000
_CHARACTER_COVERAGE = 0.9999
_WORD_START = "▁"


def learn_wordpiece(texts: Iterable[str], size: int, lowercase: bool = True) -> WordPiece:
    """A tokenizer of exactly `size` tokens: the special ones, the characters, then the merges."""
    if not 0 < size <= MAX_SIZE:
        raise UserError(f"--size is {size}. It must be between 1 and {MAX_SIZE:,}.")
    words = _count_words(texts, WordPiece(SPECIAL_TOKENS, lowercase))
    if not words:
        raise UserError("The input has no words to learn a vocabulary from.")
    vocab = dict.fromkeys([*SPECIAL_TOKENS, *_alphabet(words)])
    if len(vocab) > size:
        raise UserError(
            f"The text's characters alone need {len(vocab)} tokens. Raise --size above that."
        )
    vocab |= dict.fromkeys(_merges(words, size + len(vocab)))
    if len(vocab) < size:
        raise UserError(
            f"The text has only {len(vocab)} distinct pieces. Lower --size, or give more text."
        )
    return WordPiece(list(vocab)[:size], lowercase)


def _count_words(texts: Iterable[str], splitter: WordPiece) -> collections.Counter[str]:
    """sentencepiece sees BERT's own words, so that no piece crosses a boundary BERT would cut."""
    spaced: collections.Counter[str] = collections.Counter()
    for text in texts:
        spaced.update(text.split())
        if len(spaced) > _MAX_WORDS:
            spaced = collections.Counter(dict(spaced.most_common(_MAX_WORDS // 2)))
    words: collections.Counter[str] = collections.Counter()
    for text, count in spaced.items():  # Normalising is slow, so each spelling has it once.
        for word in splitter.words(text):
            words[word] += count
    return words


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
