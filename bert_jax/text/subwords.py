"""The tokenizers of RoBERTa (byte-level BPE), and of ALBERT and XLM-R (sentencepiece's unigram)."""

import functools
import hashlib
import json
import re
import unicodedata
from typing import Any

import numpy as np
import tokenizers
from etils import epath
from tokenizers import pre_tokenizers

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import SETTINGS_FILE, Tokenizer, Word

JSON_FILE = "tokenizer.json"

_SPECIAL = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}
_PROBE = "The naïve ﬁrst  WORDS: ``Zürich's'' 12.5% 東京"
# After a space, and as in BERT at punctuation or a Chinese character. "Ġ" is a space as a byte.
_STARTS_WORD = re.compile("[Ġ▁\\u3400-\\u9fff]")


class Subwords(Tokenizer):
    """Gives the ids of transformers, from the text of a `tokenizer.json`."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._backend = whole = tokenizers.Tokenizer.from_str(text)
        whole.no_padding()
        whole.no_truncation()
        ids = whole.get_vocab()
        names = {i: token for token, i in ids.items()}
        self.vocab = tuple(names.get(i, f"[unused-{i}]") for i in range(max(names) + 1))
        added = {token.content for token in whole.get_added_tokens_decoder().values()}
        self._special = {}
        for role, spellings in _SPECIAL.items():
            if not (known := [spelling for spelling in spellings if spelling in added]):
                raise UserError(f"it has no {' or '.join(spellings)}. Name a model of the family.")
            self._special[f"{role}_token"] = known[0]
        special_ids = [ids[token] for token in self._special.values()]
        self.pad_id, self.unk_id, self.cls_id, self.sep_id, self.mask_id = special_ids
        self.separators = len(whole.encode("", "").ids) - 2
        if self.separators not in (1, 2):
            raise UserError("it does not put [CLS] and [SEP] around a pair as the family does.")

        # The backend must not find special tokens in a text: neither whole, nor as pieces.
        spec = json.loads(whole.to_str())
        pieces = spec["model"]["vocab"]
        spec["added_tokens"] = [
            t for t in spec["added_tokens"] if t["id"] >= len(pieces) or not t["special"]
        ]
        if spec["model"]["type"] == "Unigram":
            for i in (i for i in special_ids if i < len(pieces)):
                pieces[i][0] += " "  # No piece of a text has a space.
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._backend.encode_special_tokens = True

    def __reduce__(self) -> tuple[Any, ...]:
        return Subwords, (self._text,)

    def spelling(self, token_id: int) -> str:
        return self._backend.decode([token_id]).strip() or self.vocab[token_id]

    def split(self, text: str) -> list[Word]:
        chinese = pre_tokenizers.Split(tokenizers.Regex(r"\p{Han}"), "isolated")
        splitter = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), chinese])
        found = splitter.pre_tokenize_str(self._clean(text))
        pieces = self.word_ids([word for word, _ in found])
        return [Word(ids, *span) for ids, (_, span) in zip(pieces, found, strict=True) if ids]

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        def starts(token: str, shown: str) -> bool:
            # A piece that starts in the middle of a character's bytes is shown as U+FFFD.
            is_mark = shown[:1] not in "\ufffd" and unicodedata.category(shown[0])[0] in "PS"
            return is_mark or bool(_STARTS_WORD.match(token) or _STARTS_WORD.match(shown))

        shown = self._backend.decode_batch([[i] for i in range(len(self))])
        return ~np.array(list(map(starts, self.vocab, shown)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """From its pieces and what it makes of a text, since the file has many spellings."""
        content = [self.vocab, self.tokenize(_PROBE, _PROBE).ids]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def save(self, folder: epath.Path, **settings: Any) -> None:
        paths.write_text(folder / JSON_FILE, self._text)
        inputs = ["input_ids", *["token_type_ids"] * (self.separators == 1), "attention_mask"]
        own = {"format_version": 1, "model_input_names": inputs, **self._special}
        # This class takes the file as it is. The family's own rebuild it with their defaults.
        kind = {"tokenizer_class": "PreTrainedTokenizerFast"}
        paths.write_json(folder / SETTINGS_FILE, own | settings | kind)
