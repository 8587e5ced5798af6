"""Learns a byte-level BPE vocabulary, which spells any text without [UNK]."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from bert_jax.errors import UserError
from bert_jax.text.subwords import Subwords
from bert_jax.text.word_counts import check_size, mixed_counts, too_few_pieces
from bert_jax.text.wordpiece import SPECIAL_TOKENS

# GPT-2's rule would cut a word at each vowel sign of Hindi or Thai, and at Persian's joiners.
_LETTER = r"\p{L}\p{M}\x{200C}\x{200D}"
_WORD = rf" ?[{_LETTER}]+| ?\p{{N}}+| ?[^\s{_LETTER}\p{{N}}]+|\s+(?!\S)|\s+"
# In a script without spaces, a word is a whole phrase.
_MAX_WORD_BYTES = 120
# The trainer takes no counts, and so reads each word again and again: this many in all, at most.
_MAX_OCCURRENCES = 10**8


def learn_byte_bpe(
    sources: Iterable[Iterable[str]],
    weight: Callable[[int, float], float],
    size: int,
    lowercase: bool = True,
    strip_accents: bool | None = None,
) -> Subwords:
    """Exactly `size` tokens: the special ones, the 256 bytes, and then the merges."""
    check_size(size)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size < (least := len(SPECIAL_TOKENS) + len(alphabet)):
        raise UserError(f"The bytes alone need {least} tokens. Raise --size above that.")
    stripping = [normalizers.NFD(), normalizers.StripAccents()] if strip_accents else []
    normalizer = normalizers.Sequence(
        [*stripping, normalizers.NFC(), *[normalizers.Lowercase()] * lowercase]
    )
    splitter = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(_WORD), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )

    def split(text: str) -> Iterator[str]:
        spaced = text if text.startswith("\n") else f" {text}"
        for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(spaced)):
            for start in range(0, len(word), _MAX_WORD_BYTES):
                yield word[start : start + _MAX_WORD_BYTES]

    learnt = tokenizers.Tokenizer(models.BPE())
    learnt.pre_tokenizer = pre_tokenizers.WhitespaceSplit()  # No byte is spelt as a space.
    # As in RoBERTa and ModernBERT, [MASK] stands for a word together with its leading space.
    special = [tokenizers.AddedToken(x, special=True, lstrip=x == "[MASK]") for x in SPECIAL_TOKENS]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    learnt.train_from_iterator(_repeated(mixed_counts(sources, weight, split)), trainer)
    if learnt.get_vocab_size() < size:
        raise too_few_pieces(learnt.get_vocab_size())
    learnt.normalizer, learnt.pre_tokenizer = normalizer, splitter
    learnt.decoder = decoders.ByteLevel()
    learnt.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(x, learnt.token_to_id(x)) for x in ("[CLS]", "[SEP]")],
    )
    return Subwords(learnt.to_str())


def _repeated(counts: Mapping[str, int]) -> Iterator[str]:
    scale = min(1, _MAX_OCCURRENCES / sum(counts.values()))
    for word, count in counts.items():
        for left in range(max(1, round(count * scale)), 0, -1000):
            yield f"{word} " * min(left, 1000)
