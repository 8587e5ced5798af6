"""BERT's WordPiece tokenizer, cased or uncased, with character offsets."""

import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import SETTINGS_FILE, Tokenizer, Word
from bert_jax.text.tokenizer import Tokens as Tokens  # Programs import it from here.
from bert_jax.textfiles import read_lines

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
VOCAB_FILE = "vocab.txt"

_RESERVED = re.compile(r"\[.+\]|<.+>")


class WordPiece(Tokenizer):
    """Gives the ids of the original tokenizer."""

    def __init__(self, vocab: Sequence[str], lowercase: bool, strip_accents: bool | None = None):
        """`strip_accents` follows `lowercase` unless it is given."""
        self.vocab = tuple(vocab)
        self.lowercase = lowercase
        self.strip_accents = lowercase if strip_accents is None else strip_accents
        # As in the original, a repeated token gets its last id and every other id stays.
        ids = {token: i for i, token in enumerate(self.vocab)}
        if missing := [token for token in SPECIAL_TOKENS[1:] if token not in ids]:
            raise UserError(
                f"The vocabulary lacks {', '.join(missing)}. Give a BERT vocab.txt with one token "
                "on each line, or make one with `bert-jax vocab`."
            )
        self.unk_id, self.cls_id, self.sep_id, self.mask_id = (ids[t] for t in SPECIAL_TOKENS[1:])
        self.pad_id = ids.get("[PAD]", 0)
        model = tokenizers.models.WordPiece(ids, unk_token="[UNK]", max_input_chars_per_word=200)
        self._backend = tokenizers.Tokenizer(model)
        self._backend.normalizer = tokenizers.normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=self.strip_accents
        )
        self._backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    def corpus_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Each spelling between spaces is looked up once."""
        spaced = [text.split(" ") for text in texts]
        spellings = list(dict.fromkeys(itertools.chain.from_iterable(spaced)))
        known = dict(zip(spellings, self.piece_ids(spellings), strict=True))
        return [[i for spelling in text for i in known[spelling]] for text in spaced]

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        return np.array([token.startswith("##") for token in self.vocab])

    def split(self, text: str) -> list[Word]:
        found = self._backend.encode(self._clean(text))
        ids, offsets = found.ids, found.offsets
        starts = [*np.flatnonzero(~self.continues_word[ids]).tolist(), len(ids)]
        return [
            Word(ids[a:b], offsets[a][0], offsets[b - 1][1]) for a, b in itertools.pairwise(starts)
        ]

    def words(self, text: str) -> list[str]:
        """The normalised words and punctuation marks that WordPiece would split further."""
        normal = self._backend.normalizer.normalize_str(self._clean(text))
        return [word for word, _ in self._backend.pre_tokenizer.pre_tokenize_str(normal)]

    def _clean(self, text: str) -> str:
        """Mends what the backend treats differently from the original, keeping every offset."""
        if text.isascii():
            return text
        if self.lowercase and "Σ" in text:
            # Python gives a word's last sigma its final form; the backend sees no context.
            lowered = text.replace("İ", "I").lower()  # İ alone grows when it is lowered.
            text = "".join(
                new if old == "Σ" else old for old, new in zip(text, lowered, strict=True)
            )
        return super()._clean(text)

    @property
    def fingerprint(self) -> str:
        content = "\n".join([str(self.lowercase), str(self.strip_accents), *self.vocab])
        return hashlib.sha256(content.encode()).hexdigest()

    def save(self, folder: epath.Path, **settings: Any) -> None:
        paths.write_text(folder / VOCAB_FILE, "".join(f"{token}\n" for token in self.vocab))
        own = {
            "format_version": 1,
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": self.lowercase,
            "strip_accents": self.strip_accents,
        }
        paths.write_json(folder / SETTINGS_FILE, own | settings)


def read_wordpiece(path: epath.Path, lowercase: bool | None = None) -> WordPiece:
    """Reads a vocabulary file, or a folder with `vocab.txt` or `tokenizer.json`.

    The casing is `lowercase` if given, else what is recorded, else what the vocabulary shows.
    """
    folder, file = (path, path / VOCAB_FILE) if path.is_dir() else (path.parent, path)
    settings = {}
    if file.name == VOCAB_FILE and (folder / SETTINGS_FILE).exists():
        settings = paths.read_json(folder / SETTINGS_FILE)
    if file.exists():
        vocab = [line.strip(" \t") for line in read_lines(file)]
        while vocab and not vocab[-1]:
            vocab.pop()
    elif (file := folder / "tokenizer.json").exists():
        vocab = _vocab_of_json(file)
    else:
        raise UserError(f"{path} has no {VOCAB_FILE}. Name a folder that has one.")

    strip_accents = None
    if lowercase is None:
        lowercase, strip_accents = settings.get("do_lower_case"), settings.get("strip_accents")
    if lowercase is None:
        lowercase = all(token == token.lower() or _RESERVED.fullmatch(token) for token in vocab)
    try:
        return WordPiece(vocab, lowercase, strip_accents)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _vocab_of_json(file: epath.Path) -> list[str]:
    model = paths.read_json(file).get("model", {})
    ids = model.get("vocab", {})
    if model.get("type", "WordPiece") != "WordPiece" or not ids:
        raise UserError(f"{file} holds no WordPiece vocabulary. Name a BERT model.")
    tokens = {i: token for token, i in ids.items()}
    return [tokens.get(i, f"[unused-{i}]") for i in range(max(tokens) + 1)]
