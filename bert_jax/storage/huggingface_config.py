"""Between an `EncoderConfig` and the `config.json` of transformers, by the family's own rules."""

import re
from collections.abc import Iterable
from typing import Any

from etils import epath

from bert_jax.errors import UserError
from bert_jax.families import FAMILIES, family_of
from bert_jax.model.config import Blocks, EncoderConfig

_FAULTS = KeyError, ValueError, TypeError, AttributeError, ZeroDivisionError
_DROPOUTS = ("dropout", "attention_dropout")
# In any family, these would change the model in a way that bert_jax does not have.
_REFUSED = {
    "auto_map": "names the folder's own code, which bert_jax never runs",
    "quantization_config": "says that the weights are quantized",
    "pruned_heads": "says that attention heads were removed",
}
_COMMON_KEYS = {
    *("model_type", "architectures", "id2label", "label2id", "num_labels", "_num_labels"),
    *("problem_type", "tie_word_embeddings", "pad_token_id", "tokenizer_class", "bert_jax"),
    # Where it came from, and how torch stores, computes and returns it.
    *("_name_or_path", "transformers_version", "finetuning_task", "dtype", "torch_dtype"),
    *("gradient_checkpointing", "use_cache", "torchscript", "use_bfloat16", "return_dict"),
    *("output_past", "output_attentions", "output_hidden_states", "chunk_size_feed_forward"),
    *("_attn_implementation_autoset", "attn_implementation", "task_specific_params"),
    *("bos_token_id", "eos_token_id", "eos_token_ids", "cls_token_id", "sep_token_id"),
    # `rank` gives the logit, and its order is the same after these.
    *("sbert_ce_default_activation_function", "sentence_transformers"),
}


def unknown_keys(theirs: dict[str, Any], config: EncoderConfig) -> set[str]:
    """Those that are neither followed, refused, nor known to be harmless."""
    family = family_of(config)
    own = {*family.known_keys, *family.supported, *family.dropout_keys, family.activation_key}
    return theirs.keys() - own - _COMMON_KEYS - _REFUSED.keys()


def _chosen(theirs: dict[str, Any], file: object, key: str, choices: Iterable[Any]) -> Any:
    values = list(choices)
    if (value := theirs.get(key, values[0])) not in values:
        raise UserError(
            f"{file}: {key} is {value!r}, and bert_jax has only "
            f"{', '.join(map(str, values))}. Name another model."
        )
    return value


def respelt(theirs: dict[str, Any], file: epath.Path | str) -> dict[str, Any]:
    """As transformers' own class spells it, where a release has a spelling and code of its own."""
    by_type = {
        name: family
        for family in FAMILIES.values()
        for name in (family.name, *family.other_types)
        if family.class_name
    }
    family = by_type[_chosen(theirs, file, "model_type", by_type)]
    theirs = theirs | {"model_type": family.name}
    known = rf".*\.({'|'.join(family.own_code)})(Config|Model|For\w+)"
    named = theirs["auto_map"].values() if isinstance(theirs.get("auto_map"), dict) else [""]
    if family.own_code and all(re.fullmatch(known, str(name)) for name in named):
        del theirs["auto_map"]
    try:
        return family.respell_config(theirs)
    except _FAULTS as error:
        raise _undescribed(file, error) from None


def _undescribed(file: object, error: Exception) -> UserError:
    return UserError(f"{file} does not describe a model that bert_jax has: {error!r}.")


def encoder_config(theirs: dict[str, Any], file: epath.Path | str) -> EncoderConfig:
    theirs = respelt(theirs, file)
    family = FAMILIES[theirs["model_type"]]
    form = family.activations[_chosen(theirs, file, family.activation_key, family.activations)]
    for key, values in family.supported.items():
        _chosen(theirs, file, key, values)
    for key in filter(theirs.get, _REFUSED):
        raise UserError(f"{file}: {key} {_REFUSED[key]}. Name another model.")
    try:
        fields = {**family.fields, **family.read_config(theirs)}
        fields |= {"activation": form} if form == "silu" else {"gelu": form}
        fields.setdefault("own_decoder", not theirs.get("tie_word_embeddings", True))
        for field, key in zip(_DROPOUTS, family.dropout_keys, strict=True):
            fields[field] = float(theirs.get(key, family.dropout))
        return EncoderConfig(family=family.name, **fields)
    except _FAULTS as error:
        raise _undescribed(file, error) from None


def hf_config_of(config: EncoderConfig) -> dict[str, Any]:
    """The other way round. It refuses a model that its family in transformers cannot hold."""
    family = family_of(config)
    if config.direction != "both" or not family.class_name:
        cause = f"is of the family {family.name}"
        if config.direction != "both":
            cause = f"reads one way (model.direction={config.direction})"
        raise UserError(
            f"This model {cause}, for which transformers has no encoder, so it cannot be "
            "exported. Use its workdir as init, or in load."
        )
    if config.blocks.name != family.fields.get("blocks", Blocks()).name:
        raise UserError(
            f"This model has the blocks {config.blocks.name!r}, which {family.class_name} lacks, "
            "so it cannot be exported. Use its workdir as init, or in load."
        )
    names = [name for name, gelu in family.activations.items() if gelu == config.gelu]
    theirs = {"model_type": family.name, **family.write_config(config)}
    theirs[family.activation_key] = [*names, *family.activations][0]
    theirs["tie_word_embeddings"] = not config.own_decoder
    for field, key in zip(_DROPOUTS, family.dropout_keys, strict=True):
        theirs[key] = getattr(config, field)

    def by_layer(c: EncoderConfig) -> dict[str, Any]:
        return c.architecture() | {"layer_kinds": list(map(c.kind_of, range(c.layers)))}

    back = by_layer(encoder_config(theirs, "The export"))
    for key, own in by_layer(config).items():
        if own != back[key] and key != "read_layers":  # That belongs to a head.
            raise UserError(
                f"This model has model.{key}={own}, and transformers' {family.class_name} has only "
                f"{back[key]}. Pre-train with model.{key}={back[key]} to export."
            )
    return theirs
