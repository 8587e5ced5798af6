"""Builds transformers' `tokenizer.json` from a SentencePiece model, or from BPE's merges."""

import base64
import json
from typing import Any

import tokenizers
from etils import epath
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from bert_jax.errors import UserError
from bert_jax.text.settings import Settings

Json = dict[str, Any]

SENTENCEPIECE_FILES = ("spm.model", "spiece.model", "sentencepiece.bpe.model")
BPE_FILES = ("vocab.json", "merges.txt")

_BRACKETS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
_ANGLES = {"pad": "<pad>", "unk": "<unk>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}
_MIXED = _BRACKETS | {"pad": "<pad>", "unk": "<unk>"}
# The special tokens of each class of transformers that reads a SentencePiece model.
_ROLES = {"DebertaV2": _BRACKETS, "Albert": _MIXED, "BigBird": _MIXED}
_ROLES |= {"XLMRoberta": _ANGLES, "Camembert": _ANGLES}
_CONTROL = 3


def from_sentencepiece(file: epath.Path, kind: str, settings: Settings) -> Json:
    """`kind` is the name of its class, without "Tokenizer"."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    if kind not in _ROLES:
        raise UserError(
            f"{file} is read for the tokenizer_class {', '.join(_ROLES)}, and this one is "
            f"{kind or 'not stated'}. Load it in transformers, and write it with save_pretrained."
        )
    model = ModelProto.FromString(file.read_bytes())
    if not model.pieces:
        raise ValueError("it has no pieces")
    roles = _roles(_ROLES[kind], settings)
    pieces = [(piece.piece, piece.score) for piece in model.pieces]
    # fairseq, which trained these two, put tokens of its own before the model's.
    if kind == "XLMRoberta":
        pieces[:3] = [(roles[role], 0.0) for role in ("cls", "pad", "sep", "unk")]
    elif kind == "Camembert":
        unused = "<s>NOTUSED", roles["pad"], "</s>NOTUSED", roles["unk"]
        pieces[:1] = [*((token, 0.0) for token in unused), ("<unk>NOTUSED", -100.0)]
    if _ROLES[kind] is _ANGLES:
        pieces.append((roles["mask"], 0.0))
    tokens = [token for token, _ in pieces]
    if roles["unk"] not in tokens:
        raise UserError(f"{file} lacks its unk_token, {roles['unk']}. Correct the settings.")
    whole = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, tokens.index(roles["unk"])))
    whole.add_special_tokens([piece.piece for piece in model.pieces if piece.type == _CONTROL])
    _set_steps(whole, kind, settings.values, model.normalizer_spec.precompiled_charsmap)
    return _framed(whole, roles, settings, is_roberta=_ROLES[kind] is _ANGLES)


def with_deberta_steps(spec: Json, settings: Settings) -> Json:
    """transformers keeps only the pieces and the map of characters from such a file."""
    own = spec.get("normalizer") or {}
    maps = [step.get("precompiled_charsmap") for step in own.get("normalizers", [own])]
    whole = tokenizers.Tokenizer(tokenizers.models.Unigram())
    _set_steps(whole, "DebertaV2", settings.values, base64.b64decode(next(filter(None, maps), "")))
    built = json.loads(whole.to_str())
    return spec | {key: built[key] for key in ("normalizer", "pre_tokenizer", "decoder")}


def from_merges(folder: epath.Path, settings: Settings) -> Json:
    """RoBERTa's byte-level BPE."""
    vocab, merges = ((folder / name).read_text() for name in BPE_FILES)
    lines = [line for line in merges.split("\n") if line and not line.startswith("#version")]
    model = tokenizers.models.BPE(json.loads(vocab), [tuple(line.split(" ")) for line in lines])
    whole = tokenizers.Tokenizer(model)
    whole.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.values.get("add_prefix_space")))
    whole.decoder = tokenizers.decoders.ByteLevel()
    return _framed(whole, _roles(_ANGLES, settings), settings, is_roberta=True)


def _roles(usual: dict[str, str], settings: Settings) -> dict[str, str]:
    return {role: settings.values.get(f"{role}_token") or token for role, token in usual.items()}


def _set_steps(whole: tokenizers.Tokenizer, kind: str, values: Json, characters: bytes) -> None:
    mapped = [normalizers.Precompiled(characters)] if characters else []
    steps: list[Any] = mapped
    splits: list[Any] = [pre_tokenizers.WhitespaceSplit()]
    scheme = "always" if values.get("add_prefix_space", True) else "never"
    if kind == "DebertaV2":
        right = normalizers.Strip(left=False)
        steps = [*mapped, right, normalizers.Replace(Regex(" {2,}"), " ")]
        if not mapped:
            steps = [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), right]
        steps[:0] = [normalizers.Lowercase()] * bool(values.get("do_lower_case"))
        splits = [pre_tokenizers.Punctuation()] * bool(values.get("split_by_punct"))
        scheme = scheme.replace("never", "first")
    elif kind == "Albert":
        steps = [normalizers.Replace(quotes, '"') for quotes in ("``", "''")]
        steps += [normalizers.NFKD(), normalizers.StripAccents()] * (not values.get("keep_accents"))
        steps += [normalizers.Lowercase()] * bool(values.get("do_lower_case", True)) + mapped
    elif kind == "BigBird":
        steps = [normalizers.Replace(Regex(r" +\z"), ""), normalizers.Replace(Regex(" {2,}"), "▁")]
        splits = []
    whole.normalizer = normalizers.Sequence(steps)
    whole.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.Metaspace("▁", scheme)])
    whole.decoder = tokenizers.decoders.Metaspace("▁", scheme)


def _framed(
    whole: tokenizers.Tokenizer, roles: dict[str, str], settings: Settings, is_roberta: bool
) -> Json:
    """With its special tokens. Those whose ids the settings state come first, in that order."""
    stated = sorted(
        (x for x in settings.added_tokens if x["id"] is not None), key=lambda x: x["id"]
    )
    whole.add_tokens([token["content"] for token in stated])
    mask = tokenizers.AddedToken(roles["mask"], lstrip=is_roberta, special=True)
    whole.add_special_tokens([*(roles[role] for role in ("cls", "sep", "unk", "pad")), mask])
    sep, cls = ((roles[role], whole.token_to_id(roles[role]) or 0) for role in ("sep", "cls"))
    whole.post_processor = (
        processors.RobertaProcessing(sep, cls, add_prefix_space=False)
        if is_roberta
        else processors.BertProcessing(sep, cls)
    )
    return dict(json.loads(whole.to_str()))
