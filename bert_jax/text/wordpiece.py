"""BERT's WordPiece tokenizer, cased or uncased, with character offsets."""

import functools
import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import SETTINGS_FILE, Tokenizer

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
VOCAB_FILE = "vocab.txt"


class WordPiece(Tokenizer):
    """BERT's own pipeline and special tokens. Any other WordPiece is a `Subwords`."""

    def __init__(
        self,
        vocab: Sequence[str],
        lowercase: bool,
        strip_accents: bool | None = None,
        as_original: bool = True,
    ):
        """`strip_accents` follows `lowercase` unless it is given.

        transformers differs from the original in two things. A word of 101 to 200 characters is
        [UNK], and a capital sigma at a word's end does not become a final one.
        """
        self.vocab, self.as_original = tuple(vocab), as_original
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
        longest = 200 if as_original else 100
        model = tokenizers.models.WordPiece(
            ids, unk_token="[UNK]", max_input_chars_per_word=longest
        )
        self._backend = tokenizers.Tokenizer(model)
        self._backend.normalizer = tokenizers.normalizers.BertNormalizer(
            lowercase=lowercase, strip_accents=self.strip_accents
        )
        self._backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    def with_words(self, words: Sequence[str]) -> "WordPiece":
        vocab = [*self.vocab, *words]
        return WordPiece(vocab, self.lowercase, self.strip_accents, self.as_original)

    def corpus_ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Each spelling between spaces is looked up once."""
        spaced = [text.split(" ") for text in texts]
        spellings = list(dict.fromkeys(itertools.chain.from_iterable(spaced)))
        known = dict(zip(spellings, self.piece_ids(spellings), strict=True))
        return [[i for spelling in text for i in known[spelling]] for text in spaced]

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        return np.array([token.startswith("##") for token in self.vocab])

    def _clean(self, text: str) -> str:
        """Mends what the backend treats differently from the original, keeping every offset."""
        if text.isascii():
            return text
        if self.as_original and self.lowercase and "Σ" in text:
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

    def as_json(self) -> str:
        """The text of a `tokenizer.json` for it."""
        whole = tokenizers.Tokenizer.from_str(self._backend.to_str())
        whole.add_special_tokens([token for token in SPECIAL_TOKENS if token in self.vocab])
        ends = ("[SEP]", self.sep_id), ("[CLS]", self.cls_id)
        whole.post_processor = tokenizers.processors.BertProcessing(*ends)
        whole.decoder = tokenizers.decoders.WordPiece()
        return whole.to_str()

    def save(self, folder: epath.Path, **settings: Any) -> None:
        paths.write_text(folder / VOCAB_FILE, "".join(f"{token}\n" for token in self.vocab))
        own = {
            "format_version": 1,
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": self.lowercase,
            "strip_accents": self.strip_accents,
            "as_original": self.as_original,
        }
        paths.write_json(folder / SETTINGS_FILE, own | settings)
