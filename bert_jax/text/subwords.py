"""Any `tokenizer.json`: byte-level BPE, sentencepiece's unigram, or WordPiece with additions."""

import functools
import hashlib
import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tokenizers
from etils import epath
from tokenizers import pre_tokenizers

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import SETTINGS_FILE, Frame, Tokenizer, Word

JSON_FILE = "tokenizer.json"

# Each role's usual spellings, for a folder that does not name its tokens.
SPECIAL = {
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<|mask|>", "<mask>"),
}
# Of a text A, and of a pair, with s for a special token.
_TEMPLATES = "(s?)A+()(s?)", "(s?)A+(s{0,2})B+(s?)"
_OTHER_TEMPLATE = (
    "its post_processor does not give [CLS] A [SEP] and [CLS] A [SEP] B [SEP], with a special "
    "token at one end at least, up to two between the texts, and the type 0 or 1 from B on."
)
_PROBE = "The naïve ﬁrst  WORDS: ``Zürich's'' 12.5% 東京"
# After a space, and as in BERT at punctuation or a Chinese character. "Ġ" is a space as a byte.
_STARTS_WORD = re.compile("[Ġ▁\\u3400-\\u9fff]")
_WORDS = pre_tokenizers.Sequence(
    [
        pre_tokenizers.BertPreTokenizer(),
        pre_tokenizers.Split(tokenizers.Regex(r"\p{Han}"), "isolated"),
    ]
)


class Subwords(Tokenizer):
    """Gives the ids of transformers, from the text of a `tokenizer.json`."""

    def __init__(self, text: str, settings: Mapping[str, Any] | None = None) -> None:
        """`settings` are those of `tokenizer_config.json` that the file itself cannot hold."""
        self._text, self._settings = text, dict(settings or {})
        whole = tokenizers.Tokenizer.from_str(text)
        whole.no_padding()
        whole.no_truncation()
        ids = whole.get_vocab()
        names = {i: token for token, i in ids.items()}
        self.vocab = tuple(names.get(i, f"[unused-{i}]") for i in range(max(names) + 1))
        added = {token.content for token in whole.get_added_tokens_decoder().values()}
        self._read_template(whole)
        (before, _, after), between = self.frame(1), self.frame(2).between
        self.cls_id, self.sep_id = (*before, *after)[0], (*after, *between, *before)[0]
        self._settings |= {"cls_token": names[self.cls_id], "sep_token": names[self.sep_id]}

        def id_of(role: str, otherwise: int | None = None) -> int:
            key = f"{role}_token"
            spellings = [self._settings[key]] if key in self._settings else SPECIAL[role]
            if known := [x for x in spellings if x in added] or [x for x in spellings if x in ids]:
                self._settings[key] = known[0]
                return int(ids[known[0]])
            if otherwise is None or key in self._settings:
                raise UserError(f"it has no {key} ({' or '.join(spellings)}), which BERT needs.")
            return otherwise

        # A vocabulary of bytes knows every text, and one from a decoder may have no padding.
        self.mask_id = id_of("mask")
        self.pad_id, self.unk_id = id_of("pad", self.sep_id), id_of("unk", self.mask_id)
        special_ids = {self.pad_id, self.unk_id, self.cls_id, self.sep_id, self.mask_id}
        self.truncates_left = self._settings.get("truncation_side") == "left"

        # The backend must not find these five in a text: neither whole, nor as pieces. It does
        # find any other added token, such as a marker of entities.
        spec = json.loads(whole.to_str())
        model, splits_all = spec["model"], self._settings.get("split_special_tokens")
        for token in spec["added_tokens"]:
            token["special"] = token["id"] in special_ids or bool(token["special"] and splits_all)
        spec["added_tokens"] = [
            t for t in spec["added_tokens"] if t["id"] >= len(model["vocab"]) or not t["special"]
        ]
        if model["type"] == "Unigram":
            for i in (i for i in special_ids if i < len(model["vocab"])):
                model["vocab"][i][0] += " "  # No piece of a text has a space.
        if model.get("dropout"):
            raise UserError("its model has dropout, so a text would get other ids each time.")
        # It would trim the offsets, and in some pipelines by a character too many.
        spec["post_processor"] = None
        self._prefix = model["continuing_subword_prefix"] if model["type"] == "WordPiece" else ""
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._backend.encode_special_tokens = True

    def _read_template(self, whole: tokenizers.Tokenizer) -> None:
        def read(*texts: str) -> tuple[Frame, list[int], list[int]]:
            """Also the types of the tokens before B, and of the rest."""
            found = whole.encode(texts[0], texts[1] if texts[1:] else None)
            shape = "".join("s" if i is None else "AB"[i] for i in found.sequence_ids)
            if not (parts := re.fullmatch(_TEMPLATES[len(texts) - 1], shape)):
                raise UserError(_OTHER_TEMPLATE)
            frame = Frame(*(tuple(found.ids[slice(*parts.span(i))]) for i in (1, 2, 3)))
            return frame, found.type_ids[: parts.end(2)], found.type_ids[parts.end(2) :]

        (single, *own), (pair, first, second) = read("a 1"), read("a 1", "b 2")
        self._frames = single, pair
        is_typed = "token_type_ids" in self._settings.get("model_input_names", ["token_type_ids"])
        self.second_type = second[0] if is_typed else 0
        has_other_types = any([*own[0], *own[1], *first]) or set(second) not in ({0}, {1})
        specials = {i for frame in self._frames for part in frame for i in part}
        if not any(single) or len(specials) > 2 or is_typed and has_other_types:
            raise UserError(_OTHER_TEMPLATE)

    def frame(self, texts: int) -> Frame:
        return self._frames[texts - 1]

    def __reduce__(self) -> tuple[Any, ...]:
        return Subwords, (self._text, self._settings)

    def with_words(self, words: Sequence[str]) -> "Subwords":
        whole = tokenizers.Tokenizer.from_str(self._text)
        whole.add_tokens([tokenizers.AddedToken(word, single_word=True) for word in words])
        return Subwords(whole.to_str(), self._settings)

    def for_words(self, at_punctuation: bool) -> "Subwords":
        """One that reads each word as `word_ids` does, whether or not they come split.

        A byte-level tokenizer would otherwise give a word without its space other ids.
        """
        if self.word_ids(["the"]) == self.piece_ids(["the"]):
            return self
        spec = json.loads(self._text)
        whole = tokenizers.Tokenizer.from_str(self._text)
        words = _WORDS if at_punctuation else pre_tokenizers.WhitespaceSplit()
        space = pre_tokenizers.Metaspace(" ", "always", split=False)
        whole.pre_tokenizer = pre_tokenizers.Sequence([words, space, whole.pre_tokenizer])
        # No offset has the space in it now, so trimming would cut a letter off.
        untrimmed = json.dumps(spec["post_processor"]).replace(
            '"trim_offsets": true', '"trim_offsets": false'
        )
        spec = json.loads(whole.to_str()) | {"post_processor": json.loads(untrimmed)}
        return Subwords(json.dumps(spec), self._settings)

    @property
    def is_wordpiece(self) -> bool:
        return bool(self._prefix)

    def spelling(self, token_id: int) -> str:
        shown = "" if self._prefix else self._backend.decode([token_id]).strip()
        return shown or self.vocab[token_id]

    def split(self, text: str) -> list[Word]:
        if self._prefix:
            return super().split(text)
        found = _WORDS.pre_tokenize_str(self._clean(text))
        pieces = self.word_ids([word for word, _ in found])
        return [Word(ids, *span) for ids, (_, span) in zip(pieces, found, strict=True) if ids]

    @functools.cached_property
    def continues_word(self) -> np.ndarray:
        def starts(token: str, shown: str) -> bool:
            # A piece that starts in the middle of a character's bytes is shown as U+FFFD.
            is_mark = shown[:1] not in "\ufffd" and unicodedata.category(shown[0])[0] in "PS"
            return is_mark or bool(_STARTS_WORD.match(token) or _STARTS_WORD.match(shown))

        if self._prefix:
            return np.array([token.startswith(self._prefix) for token in self.vocab])
        shown = self._backend.decode_batch([[i] for i in range(len(self))])
        return ~np.array(list(map(starts, self.vocab, shown)))

    @functools.cached_property
    def fingerprint(self) -> str:
        """From its pieces and what it makes of a text, since the file has many spellings."""
        content = [self.vocab, self.tokenize(_PROBE, _PROBE).ids]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def save(self, folder: epath.Path, **settings: Any) -> None:
        paths.write_text(folder / JSON_FILE, self._text)
        inputs = ["input_ids", *["token_type_ids"] * self.second_type, "attention_mask"]
        own = {"format_version": 1, **self._settings, "model_input_names": inputs}
        # This class takes the file as it is. The family's own rebuild it with their defaults.
        kind = {"tokenizer_class": "PreTrainedTokenizerFast"}
        paths.write_json(folder / SETTINGS_FILE, own | settings | kind)
