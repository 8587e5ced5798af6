"""Reads whichever tokenizer a file or a folder has, with the settings beside it."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tokenizers
from etils import epath

from bert_jax.errors import UserError
from bert_jax.text import older_files
from bert_jax.text.settings import Settings, read_settings, warn_of_unknown
from bert_jax.text.subwords import JSON_FILE, SPECIAL, Subwords
from bert_jax.text.tokenizer import SETTINGS_FILE, Tokenizer
from bert_jax.text.wordpiece import SPECIAL_TOKENS, VOCAB_FILE, WordPiece
from bert_jax.textfiles import read_lines, reading

FILES = (VOCAB_FILE, JSON_FILE)

Json = dict[str, Any]

OLDER_FILES = (*older_files.SENTENCEPIECE_FILES, *older_files.BPE_FILES)
_RESERVED = re.compile(r"\[.+\]|<.+>")
# Classes of transformers that build BERT's pipeline from the vocabulary and their settings.
_BERT_CLASSES = (
    *("Bert", "DistilBert", "Electra", "MobileBert", "ConvBert", "SqueezeBert", "LayoutLM"),
    *("Lxmert", "RetriBert", "DPRContextEncoder", "DPRQuestionEncoder", "MPNet"),
)
_BYTE_CLASSES = ("Roberta", "Longformer", "GPT2", "Bart")
_UNIGRAM_CLASSES = ("XLMRoberta", "Albert", "Camembert", "BigBird")
# These run tokenizer.json as it is.
_PLAIN_CLASSES = ("PreTrained", "TokenizersBackend")
_CLASS_OF_MODEL = {"roberta": "Roberta", "xlm-roberta": "XLMRoberta", "albert": "Albert"}
_CLASS_OF_MODEL |= {"mpnet": "MPNet", "longformer": "Roberta", "big_bird": "BigBird"}
_CLASS_OF_MODEL |= {"deberta-v2": "DebertaV2", "camembert": "Camembert"}
_CLASS_OF_MODEL |= dict.fromkeys(("bert", "distilbert", "electra", "nomic_bert"), "Bert")
_CASING = {"do_lower_case": "lowercase", "strip_accents": "strip_accents"}
_CASING |= {"tokenize_chinese_chars": "handle_chinese_chars"}

_log = logging.getLogger(__name__)


def has_tokenizer(folder: epath.Path) -> bool:
    return any((folder / name).exists() for name in FILES)


def read_tokenizer(path: epath.Path, lowercase: bool | None = None) -> Tokenizer:
    """`lowercase` overrides the casing of a WordPiece vocabulary."""
    folder = path if path.is_dir() else path.parent
    if path != folder and path.name not in FILES:  # A vocabulary of any name, on its own.
        return _wordpiece(path, _vocab_lines(path), Settings({}, [], {}, set()), lowercase)
    settings = read_settings(folder)
    warn_of_unknown(folder / SETTINGS_FILE, settings.unknown)
    kind, file = settings.class_name, folder / JSON_FILE
    if file.exists() and path.name != VOCAB_FILE:
        with _reading(file):
            return _from_json(file, settings, lowercase)
    if not (file := folder / VOCAB_FILE).exists():
        if older := [folder / name for name in OLDER_FILES if (folder / name).exists()]:
            with _reading(older[0]):
                return _from_older(older[0], settings, lowercase)
        raise UserError(
            f"{folder} has no {VOCAB_FILE} or {JSON_FILE}. Name a folder that has one. "
            "In transformers, a tokenizer's save_pretrained writes it."
        )
    if kind not in ("", *_BERT_CLASSES):
        raise UserError(
            f"{folder}: tokenizer_class is {kind}Tokenizer, which splits words in a way that "
            f"bert_jax does not have. Name a model with BertTokenizer or with a {JSON_FILE}."
        )
    return _wordpiece(file, _vocab_lines(file), settings, lowercase)


@contextlib.contextmanager
def _reading(file: epath.Path) -> Iterator[None]:
    try:
        with reading(file):
            yield
    except UserError:
        raise
    except Exception as error:  # The backend raises the plain kind.
        raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from None


def _class_of(settings: Settings) -> str:
    return settings.class_name or _CLASS_OF_MODEL.get(settings.model.get("model_type", ""), "")


def _has_types(settings: Settings) -> bool:
    """Whether its class gives token types, and the model reads them."""
    kind = _class_of(settings)
    return kind == "Albert" or kind == "DebertaV2" and settings.model.get("type_vocab_size", 0) > 1


def _from_older(file: epath.Path, settings: Settings, lowercase: bool | None) -> Tokenizer:
    if lowercase is not None:
        raise UserError(f"{file} sets its own casing. Leave out lowercase.")
    if (kind := _class_of(settings)) in ("Roberta", "Longformer"):
        spec = older_files.from_merges(file.parent, settings)
    else:
        spec = older_files.from_sentencepiece(file, kind, settings)
    return _subwords(file, spec, settings, _has_types(settings))


def _vocab_lines(file: epath.Path) -> list[str]:
    vocab = [line.strip(" \t") for line in read_lines(file)]
    while vocab and not vocab[-1]:
        vocab.pop()
    return vocab


def _from_json(file: epath.Path, settings: Settings, lowercase: bool | None) -> Tokenizer:
    text = file.read_bytes().decode("utf-8-sig")
    spec, values = json.loads(text), settings.values
    kind = _class_of(settings)
    model, normalizer = spec["model"], spec.get("normalizer") or {}
    # The earliest files do not name their type.
    is_wordpiece = model.get("type", "BPE" if "merges" in model else "WordPiece") == "WordPiece"
    is_wordpiece &= isinstance(model["vocab"], dict)
    has_bert_normalizer = normalizer.get("type") == "BertNormalizer"
    splits_as_bert = (spec.get("pre_tokenizer") or {}).get("type") == "BertPreTokenizer"
    if is_wordpiece and (
        kind in _BERT_CLASSES or not kind and has_bert_normalizer and splits_as_bert
    ):
        if not (has_bert_normalizer and splits_as_bert):
            _log.warning(
                f"{file}: as in transformers, {kind}Tokenizer replaces its normalizer and "
                "pre_tokenizer. To run them, set tokenizer_class to PreTrainedTokenizerFast."
            )
        tokens = {i: token for token, i in model["vocab"].items()}
        vocab = [tokens.get(i, f"[unused-{i}]") for i in range(max(tokens) + 1)]
        return _wordpiece(file, vocab, settings, lowercase, spec)

    if lowercase is not None:
        if not has_bert_normalizer:
            raise UserError(f"{file} sets its own casing. Leave out lowercase.")
        normalizer |= {"lowercase": lowercase, "strip_accents": None}
    if kind in _BYTE_CLASSES:
        _set_prefix_space(file, spec, bool(values.get("add_prefix_space")))
    elif kind in _UNIGRAM_CLASSES:
        _check_unigram(file, spec, kind, values)
    elif kind == "DebertaV2":
        spec = older_files.with_deberta_steps(spec, settings)
    elif kind not in ("", *_PLAIN_CLASSES):
        _log.warning("%s is run as it is. Its tokenizer_class, %sTokenizer, may not.", file, kind)
    return _subwords(file, spec, settings, _has_types(settings) or not settings.model)


def _wordpiece(
    file: epath.Path,
    vocab: Sequence[str],
    settings: Settings,
    lowercase: bool | None,
    spec: Json | None = None,
) -> Tokenizer:
    """The casing is `lowercase` if given, else what is recorded, else what the vocabulary shows."""
    values, own = settings.values, (spec or {}).get("normalizer") or {}
    casing: Json = {"lowercase": None, "strip_accents": None, "handle_chinese_chars": True}
    casing |= {key: own[key] for key in casing if key in own and not values}
    casing |= {ours: values[theirs] for theirs, ours in _CASING.items() if theirs in values}
    if lowercase is not None:
        casing |= {"lowercase": lowercase, "strip_accents": None}
    if casing["lowercase"] is None:
        shown = all(token == token.lower() or _RESERVED.fullmatch(token) for token in vocab)
        casing["lowercase"] = own.get("lowercase", shown)
        if settings.model and not casing["lowercase"]:
            _log.warning(
                "%s is cased, and is read so. Without do_lower_case, transformers would lowercase.",
                file,
            )
    usual = {f"{role}_token": spellings[0] for role, spellings in SPECIAL.items()}
    if settings.class_name == "MPNet":
        usual = {f"{role}_token": x[-1] for role, x in SPECIAL.items()} | {"unk_token": "[UNK]"}
    roles = {key: values.get(key) or token for key, token in usual.items()}
    added = {t["content"] for t in (*settings.added_tokens, *(spec or {}).get("added_tokens", ()))}
    pieces = tokenizers.Tokenizer(
        tokenizers.models.WordPiece(
            {t: i for i, t in enumerate(vocab)}, unk_token=roles["unk_token"]
        )
    )
    pieces.normalizer = tokenizers.normalizers.BertNormalizer(**casing)
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    pieces.decoder = tokenizers.decoders.WordPiece()

    takes_types = "token_type_ids" in values.get("model_input_names", ["token_type_ids"])
    takes_types &= settings.class_name != "DistilBert" or "model_input_names" in values
    types = settings.model.get(
        "type_vocab_size", 2 * (settings.model.get("model_type") != "distilbert")
    )
    if (
        tuple(roles.values()) == SPECIAL_TOKENS
        and added <= set(SPECIAL_TOKENS) & set(vocab)
        and casing["handle_chinese_chars"]
        and values.get("truncation_side") != "left"
        and (takes_types or types < 2 or "format_version" in values)
    ):
        # A folder of transformers has its rules, and anything else has the original's.
        is_theirs = bool(spec or settings.model) and "format_version" not in values
        as_original = values.get("as_original", True) and not is_theirs
        try:
            return WordPiece(vocab, bool(casing["lowercase"]), casing["strip_accents"], as_original)
        except UserError as error:
            raise UserError(f"{file}: {error}") from None

    pieces.add_special_tokens([token for token in roles.values() if token in vocab])
    built = json.loads(pieces.to_str())
    built["added_tokens"] = (spec or {}).get("added_tokens") or built["added_tokens"]
    ends = [(roles[key], pieces.token_to_id(roles[key])) for key in ("sep_token", "cls_token")]
    if None in (i for _, i in ends):
        raise UserError(f"{file} lacks its cls_token or sep_token. Correct {SETTINGS_FILE}.")
    template = "RobertaProcessing" if settings.class_name == "MPNet" else "BertProcessing"
    built["post_processor"] = {"type": template, "sep": ends[0], "cls": ends[1]}
    if template == "RobertaProcessing":
        built["post_processor"] |= {"trim_offsets": True, "add_prefix_space": False}
    named = Settings(roles | values, settings.added_tokens, settings.model, set())
    return _subwords(file, built, named, has_types=takes_types)


def _subwords(file: epath.Path, spec: Json, settings: Settings, has_types: bool) -> Subwords:
    """With the tokens that the settings add, each of which must get the id that they state."""
    values = settings.values
    whole = tokenizers.Tokenizer.from_str(json.dumps(spec))
    have, added = {each.content for each in whole.get_added_tokens_decoder().values()}, []
    for token in sorted(settings.added_tokens, key=lambda t: (t["id"] is None, t["id"] or 0)):
        if token["id"] is not None or token["content"] not in have:
            added.append(tokenizers.AddedToken(**{k: v for k, v in token.items() if k != "id"}))
            have.add(token["content"])
    whole.add_tokens(added)
    for token in settings.added_tokens:
        if token["id"] not in (None, found := whole.token_to_id(token["content"])):
            raise UserError(
                f"{file.parent}: the added token {token['content']!r} is listed with the id "
                f"{token['id']}, and its place in the vocabulary is {found}. Save it again."
            )
    keys = (*(f"{role}_token" for role in SPECIAL), "truncation_side", "split_special_tokens")
    kept = {key: values[key] for key in keys if values.get(key)}
    kept["model_input_names"] = values.get("model_input_names", ["token_type_ids"] * has_types)
    try:
        return Subwords(whole.to_str(), kept)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None


def _set_prefix_space(file: epath.Path, spec: Json, wanted: bool) -> None:
    if (spec.get("pre_tokenizer") or {}).get("type") == "ByteLevel" and not spec.get("normalizer"):
        spec["pre_tokenizer"]["add_prefix_space"] = wanted
    else:
        _log.warning(
            "%s is run as it is. transformers 5 would replace its normalizer and pre_tokenizer, "
            "unless tokenizer_class is PreTrainedTokenizerFast.",
            file,
        )


def _check_unigram(file: epath.Path, spec: Json, kind: str, values: Json) -> None:
    """transformers builds these anew from their settings, so the file must agree with them."""
    steps = json.dumps([spec.get("normalizer"), spec.get("pre_tokenizer")])
    found = {"add_prefix_space": not re.search(r'"never"|"add_prefix_space": false', steps)}
    if kind == "Albert":
        found |= {
            "do_lower_case": '"Lowercase"' in steps,
            "keep_accents": '"StripAccents"' not in steps,
        }
    for key, value in found.items():
        if bool(given := values.get(key, value)) != value:
            raise UserError(
                f"{file.parent / SETTINGS_FILE}: {key} is {given}, and {JSON_FILE} has {value}. "
                "Load the tokenizer in transformers, and write it again with save_pretrained."
            )
