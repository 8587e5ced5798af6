"""What the package needs of a tokenizer, whichever kind of vocabulary it has."""

import abc
import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import regex
import tokenizers
from etils import epath

SETTINGS_FILE = "tokenizer_config.json"

# Thai, Lao, Tibetan, Burmese, Khmer and kana. Chinese characters are words of their own to BERT.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\uff66-\uff9f]")

_ATTACHED = regex.compile(r"[\p{Mn}\u1160-\u11ff\ud7b0-\ud7ff\uff9e\uff9f]+")
_CHUNK_CHARACTERS = 2**16
_SURROGATE = re.compile("[\ud800-\udfff]")


def letter_end(text: str, end: int) -> int:
    """`end`, or the next place that parts no letter from its accent, or a syllable of Korean.

    A tokenizer that composes or strips those leaves them outside the offsets of its token.
    """
    return attached.end() if (attached := _ATTACHED.match(text, end)) else end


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


class Frame(NamedTuple):
    """The special tokens around a text or a pair. BERT's are [CLS] A [SEP] B [SEP]."""

    before: tuple[int, ...]
    between: tuple[int, ...]
    after: tuple[int, ...]

    def inside(self, items: Any) -> Any:
        """Of a sequence with an item for each token, those between `before` and `after`."""
        return items[len(self.before) : len(items) - len(self.after)]


class Tokenizer(abc.ABC):
    """A literal "[SEP]" in a text is ordinary text. The names are BERT's: [CLS] may be "<s>"."""

    vocab: tuple[str, ...]
    pad_id: int
    unk_id: int
    cls_id: int
    sep_id: int
    mask_id: int
    # The type of B's tokens. RoBERTa has 0.
    second_type = 1
    # Whether a long text loses its start, and not its end.
    truncates_left = False
    _backend: tokenizers.Tokenizer

    def __len__(self) -> int:
        return len(self.vocab)

    def frame(self, texts: int) -> Frame:
        """That of an example of one or two texts."""
        return Frame((self.cls_id,), (self.sep_id,) * (texts - 1), (self.sep_id,))

    def specials(self, texts: int) -> int:
        """How many [CLS] and [SEP] an example of one or two texts has."""
        return sum(map(len, self.frame(texts)))

    def tokenize(self, text: str, pair: str | None = None) -> Tokens:
        before, between, after = self.frame(1 if pair is None else 2)
        a, a_offsets = self._encode(text)
        b, b_offsets = ([], []) if pair is None else self._encode(pair)
        ids, none = [*before, *a, *between, *b, *after], [(0, 0)]
        offsets = none * len(before) + a_offsets + none * len(between) + b_offsets
        offsets += none * len(after)
        second = 0 if pair is None else len(b) + len(after)
        type_ids = [0] * (len(ids) - second) + [self.second_type] * second
        return Tokens(ids, [self.vocab[i] for i in ids], offsets, type_ids)

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and offsets that leave out the space which a token may hold."""
        encoding, offsets = self._backend.encode(self._clean(text), add_special_tokens=False), []
        for start, end in encoding.offsets:
            own = text[start:end]
            if word := own.strip():
                start += own.index(word)
                offsets.append((start, start + len(word)))
            else:
                offsets.append((start if own.strip(" ") else end, end))
        return encoding.ids, offsets

    def piece_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """The ids of many texts, on all cores, without [CLS] and [SEP]."""
        ids: list[list[int]] = []
        for start in range(0, len(texts), 1024):  # The backend's results are large.
            chunk = [self._clean(text) for text in texts[start : start + 1024]]
            ids += [e.ids for e in self._backend.encode_batch_fast(chunk, add_special_tokens=False)]
        return ids

    def outer_ids(self, texts: Sequence[str], count: int) -> list[list[int]]:
        """As `piece_ids`, but a very long text may lack all but its first and last `count` ids."""
        ids = self.piece_ids([text if len(text) <= 4 * _CHUNK_CHARACTERS else "" for text in texts])
        for i, text in enumerate(texts):
            if len(text) > 4 * _CHUNK_CHARACTERS:
                starts = range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS)
                # Before a space, where there is one, so that no word is parted.
                cuts = [max(text.rfind(" ", at - 1024, at), 0) or at for at in starts]
                chunks = collections.deque(itertools.pairwise([0, *cuts, len(text)]))
                first, last = list[int](), list[int]()
                while chunks and len(first) < count:
                    first += self.piece_ids([text[slice(*chunks.popleft())]])[0]
                while chunks and len(last) < count:
                    last[:0] = self.piece_ids([text[slice(*chunks.pop())]])[0]
                ids[i] = first + last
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

    def split(self, text: str) -> list[Word]:
        """The words and punctuation marks of a text."""
        ids, offsets = self._encode(text)
        starts = [*np.flatnonzero(~self.continues_word[ids]).tolist(), len(ids)]
        return [
            Word(ids[a:b], offsets[a][0], offsets[b - 1][1]) for a, b in itertools.pairwise(starts)
        ]

    def words(self, text: str) -> list[str]:
        """The normalised words and punctuation marks that the model would split further."""
        normalizer, text = self._backend.normalizer, self._clean(text)
        normal = normalizer.normalize_str(text) if normalizer else text
        return [word for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(normal)]

    def words_to_tag(self, text: str, pieces: bool) -> list[Word]:
        """With `pieces`, a run of a script without spaces is cut wherever a token starts."""
        words: list[Word] = []
        for word in self.split(text):
            end = letter_end(text, word.end)
            if not (pieces and UNSPACED.search(text, word.start, end)):
                words.append(Word(word.ids, word.start, end))
                continue
            first = len(words)
            for token, (a, b) in zip(*self._encode(text[word.start : end]), strict=True):
                if len(words) > first and word.start + a < words[-1].end:  # The same character.
                    words[-1] = Word([*words[-1].ids, token], words[-1].start, word.start + b)
                else:
                    words.append(Word([token], word.start + a, word.start + b))
        return [w for w in words if w.start < w.end]

    def text_of(self, ids: Sequence[int]) -> str:
        """About the text that gave these ids, to show to a reader."""
        return str(self._backend.decode(list(ids))).replace(" ##", "")

    @functools.cached_property
    def has_newlines(self) -> bool:
        """Whether it tells the end of a line from a space."""
        broken, spaced = self.piece_ids(["a\na", "a a"])
        return broken != spaced and self.unk_id not in broken

    @functools.cached_property
    def drops_marks(self) -> bool:
        """Whether it strips accents, and with them the vowel signs of Hindi or Thai."""
        normalizer = self._backend.normalizer
        return bool(normalizer) and normalizer.normalize_str("\u0915\u0941").strip("▁ ") == "\u0915"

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
