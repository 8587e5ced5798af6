"""What the package needs of a tokenizer, whichever kind of vocabulary it has."""

import abc
import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from etils import epath

SETTINGS_FILE = "tokenizer_config.json"

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class Tokens:
    """A text or a pair as the model reads it, with [CLS] and [SEP]."""

    ids: list[int]
    tokens: list[str]
    # (start, end) in the characters of the token's own text; (0, 0) for [CLS] and [SEP].
    offsets: list[tuple[int, int]]
    type_ids: list[int]


@dataclasses.dataclass(frozen=True)
class Word:
    ids: list[int]
    # In the text's characters.
    start: int
    end: int


class Tokenizer(abc.ABC):
    """A literal "[SEP]" in a text is ordinary text. The names are BERT's: [CLS] may be "<s>"."""

    vocab: tuple[str, ...]
    pad_id: int
    unk_id: int
    cls_id: int
    sep_id: int
    mask_id: int
    # The [SEP]s between A and B. RoBERTa has two, and no type of its own for B.
    separators = 1
    _backend: tokenizers.Tokenizer

    def __len__(self) -> int:
        return len(self.vocab)

    def specials(self, texts: int) -> int:
        """How many [CLS] and [SEP] an example of one or two texts has."""
        return 2 + (texts - 1) * self.separators

    def tokenize(self, text: str, pair: str | None = None) -> Tokens:
        ids, offsets, type_ids = [self.cls_id], [(0, 0)], [0]
        for second, part in enumerate([text] if pair is None else [text, pair]):
            encoding = self._backend.encode(self._clean(part), add_special_tokens=False)
            more = second * (self.separators - 1)
            ids += [*[self.sep_id] * more, *encoding.ids, self.sep_id]
            offsets += [*[(0, 0)] * more, *encoding.offsets, (0, 0)]
            type_ids += [0 if more else second] * (len(ids) - len(type_ids))
        return Tokens(ids, [self.vocab[i] for i in ids], offsets, type_ids)

    def piece_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of many texts, on all cores, without [CLS] and [SEP]."""
        ids: list[list[int]] = []
        for start in range(0, len(texts), 1024):  # The backend's results are large.
            chunk = [self._clean(text) for text in texts[start : start + 1024]]
            ids += [e.ids for e in self._backend.encode_batch_fast(chunk, add_special_tokens=False)]
        return ids

    def corpus_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The same ids, for much running text."""
        return self.piece_ids(texts)

    def word_ids(self, words: Sequence[str]) -> list[list[int]]:
        """Of words on their own, each as it would be after a space."""
        return self.piece_ids([f" {word}" for word in words])

    def spelling(self, token_id: int) -> str:
        """A token as it is shown to a reader."""
        return self.vocab[token_id]

    @abc.abstractmethod
    def split(self, text: str) -> list[Word]:
        """The words and punctuation marks of a text, for tagging."""

    @property
    @abc.abstractmethod
    def continues_word(self) -> np.ndarray:
        """For each id, whether it is a later piece of a word."""

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str:
        """Equal for tokenizers that give equal ids."""

    @abc.abstractmethod
    def save(self, folder: epath.Path, **settings: Any) -> None:
        """Writes its files in the layout of Hugging Face, with more `settings` for transformers."""

    def _clean(self, text: str) -> str:
        """Mends what the backend cannot take, keeping every offset."""
        return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
