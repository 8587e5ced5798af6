"""What the files beside a tokenizer say of it, read as transformers reads them."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.tokenizer import SETTINGS_FILE

SPECIAL_FILE, ADDED_FILE = "special_tokens_map.json", "added_tokens.json"

_LISTS = ("additional_special_tokens", "extra_special_tokens")
# `Tokenizer.save` writes what these say, in its own way.
REWRITTEN = {
    *("tokenizer_class", "do_lower_case", "strip_accents", "tokenize_chinese_chars", *_LISTS),
    *(
        "keep_accents",
        "add_prefix_space",
        "split_by_punct",
        "added_tokens_decoder",
        "model_specific_special_tokens",
    ),
    *("model_input_names", "format_version", "as_original"),
}
_FOLLOWED = {*REWRITTEN, "split_special_tokens", "truncation_side", "model_max_length", "max_len"}
_HARMLESS = {
    # Where it came from.
    *("name_or_path", "is_local", "local_files_only", "backend", "special_tokens_map_file"),
    *("tokenizer_file", "full_tokenizer_file", "vocab_file", "merges_file", "init_inputs"),
    *("model_type", "processor_class", "from_slow", "use_fast", "legacy", "vocab_type", "unk_id"),
    # The arguments of its last call, and padding, which segment ids replace.
    *("max_length", "stride", "truncation_strategy", "truncation", "padding", "padding_side"),
    *("pad_to_multiple_of", "pad_token_type_id"),
    # For decoding, and for offsets, which never include a space here.
    *("clean_up_tokenization_spaces", "errors", "chat_template", "trim_offsets"),
    # Only the tokenizers in Python of transformers 4 read these.
    *("do_basic_tokenize", "never_split", "remove_space", "sp_model_kwargs"),
    # It takes no notice of these beside a template.
    *("add_bos_token", "add_eos_token"),
}
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Settings:
    # Those of tokenizer_config.json, with each special token as its text.
    values: dict[str, Any]
    # As in tokenizer.json, but that one whose id is not stated has None.
    added_tokens: list[dict[str, Any]]
    # The config.json beside them, if it is of transformers.
    model: Mapping[str, Any]
    # The keys that are neither followed nor known to be harmless.
    unknown: set[str]

    @property
    def class_name(self) -> str:
        """Without "Tokenizer" and "Fast". Empty if it is left to the model's type."""
        name = self.values.get("tokenizer_class") or self.model.get("tokenizer_class") or ""
        return name.removesuffix("Fast").removesuffix("Tokenizer")


def warn_of_unknown(file: object, keys: Iterable[str]) -> None:
    if keys := sorted(keys):
        _log.warning(
            "%s: neither bert_jax nor the model's own class reads %s.", file, ", ".join(keys)
        )


def read_settings(folder: epath.Path) -> Settings:
    def read(name: str) -> dict[str, Any]:
        return paths.read_json(folder / name) if (folder / name).exists() else {}

    values, model = read(SETTINGS_FILE), read("config.json")
    if values.get("auto_map"):
        raise UserError(
            f"{folder / SETTINGS_FILE}: auto_map names the folder's own code, which bert_jax never "
            "runs. Remove it, if the stock tokenizer is the right one."
        )
    try:
        listed = values.get("added_tokens_decoder")
        values |= read(SPECIAL_FILE) if listed is None else {}
        roles = {
            k: v for k, v in values.items() if k.endswith("_token") and isinstance(v, str | dict)
        }
        special: list[Any] = list(roles.values())
        for more in (values.get(key) or () for key in (*_LISTS, "model_specific_special_tokens")):
            special += more.values() if isinstance(more, dict) else more
        special = [_token(token, None, special=True) for token in special]
        names = {token["content"] for token in special}
        if listed is None:
            added = [_token(x, i, special=x in names) for x, i in read(ADDED_FILE).items()]
        else:
            added = [_token(token, int(i), special=False) for i, token in listed.items()]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{folder} has a malformed special or added token ({error!r}).") from None
    unknown = {key for key in values if not key.endswith("_token")} - _FOLLOWED - _HARMLESS
    values |= {key: _token(token, None, True)["content"] for key, token in roles.items()}
    return Settings(values, added + special, model if "model_type" in model else {}, unknown)


def _token(given: str | Mapping[str, Any], token_id: int | None, special: bool) -> dict[str, Any]:
    fields: Mapping[str, Any] = {"content": given} if isinstance(given, str) else given
    special = special or fields.get("special", False)
    usual = dict.fromkeys(_FLAGS, False) | {"normalized": not special}
    flags = {flag: bool(fields.get(flag, usual[flag])) for flag in _FLAGS} | {"special": special}
    return {"id": token_id, "content": fields["content"], **flags}
