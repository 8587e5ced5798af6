"""Between an `EncoderConfig` and the `config.json` of transformers."""

import dataclasses
from typing import Any

from etils import epath

from bert_jax.errors import UserError
from bert_jax.model.config import FAMILIES, EncoderConfig
from bert_jax.weights.names import MODEL_TYPES

# The start of each architecture's class names.
CLASSES = {
    "bert": "Bert",
    "roberta": "Roberta",
    "xlm-roberta": "XLMRoberta",
    "albert": "Albert",
    "distilbert": "DistilBert",
    "electra": "Electra",
}

_GELUS = {"gelu": "erf", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}
# Settings that change what the model computes, with the values that we implement.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": MODEL_TYPES,
    "hidden_act": tuple(_GELUS),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "tie_word_embeddings": (True,),
    "num_hidden_groups": (1,),
    "inner_group_num": (1,),
    "summary_type": ("first",),
    "summary_activation": ("gelu",),
}
# Their heads have the erf form, whatever their layers have.
_ONLY_ERF = ("roberta", "xlm-roberta", "electra")
_DISTILBERT_KEYS = {
    "n_layers": "num_hidden_layers",
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}
# What must survive the way there and back.
_COMPARED = (
    *("positions", "embedding_width", "shared_layers", "position_offset"),
    *("type_count", "norm_epsilon", "pooler"),
)


def encoder_config(theirs: dict[str, Any], file: epath.Path | str) -> EncoderConfig:
    family = theirs.get("model_type", "bert")
    if family == "distilbert":
        theirs = {_DISTILBERT_KEYS.get(key, key): value for key, value in theirs.items()}
    erf = {"hidden_act": ("gelu",)} if family in _ONLY_ERF else {}
    for key, values in (_SUPPORTED | erf).items():
        if theirs.get(key, values[0]) not in values:
            raise UserError(
                f"{file}: {key} is {theirs[key]!r}, and bert_jax has only "
                f"{', '.join(map(str, values))}. Name another model."
            )
    try:
        width = theirs["hidden_size"]
        offset = theirs.get("pad_token_id", 1) + 1 if "roberta" in family else 0
        narrow = theirs.get("embedding_size", 128) if family in ("albert", "electra") else 0
        fields: dict[str, Any] = FAMILIES[family] | {
            "type_count": 0 if family == "distilbert" else theirs.get("type_vocab_size", 2),
            "norm_epsilon": theirs.get("layer_norm_eps", 1e-12),
        }
        return EncoderConfig(
            family=family,
            layers=theirs["num_hidden_layers"],
            width=width,
            heads=theirs["num_attention_heads"],
            mlp_width=theirs["intermediate_size"],
            vocab_size=theirs["vocab_size"],
            max_positions=theirs.get("max_position_embeddings", 512) - offset,
            position_offset=offset,
            embedding_width=0 if (family, narrow) == ("electra", width) else narrow,
            gelu=_GELUS[theirs.get("hidden_act", "gelu_new" if family == "albert" else "gelu")],
            **fields,
        )
    except (KeyError, ValueError, TypeError) as error:
        raise UserError(f"{file} does not describe a BERT: {error!r}. Correct it.") from None


def their_config(config: EncoderConfig) -> dict[str, Any]:
    """The other way round. It refuses a model that its family in transformers cannot hold."""
    if config.direction != "both":
        raise UserError(
            f"This model reads one way (model.direction={config.direction}), which no encoder of "
            "transformers does, so it cannot be exported. Use its workdir as init, or in load."
        )
    # Workdirs from before the family was recorded show it by their lack of types.
    family = config.family if config.type_count else "distilbert"
    theirs = {
        "model_type": family,
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "intermediate_size": config.mlp_width,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_positions + config.position_offset,
        "hidden_act": {"erf": "gelu", "tanh": "gelu_pytorch_tanh"}[config.gelu],
    }
    if family == "distilbert":
        renamed = {bert: distilbert for distilbert, bert in _DISTILBERT_KEYS.items()}
        theirs = {renamed.get(key, key): value for key, value in theirs.items()}
    else:
        theirs |= {"type_vocab_size": config.type_count, "layer_norm_eps": config.norm_epsilon}
    if family in ("albert", "electra"):
        theirs["embedding_size"] = config.table_width
    if config.position_offset:
        theirs["pad_token_id"] = config.position_offset - 1

    back = encoder_config(theirs | {"hidden_act": "gelu"}, "The export")
    back = dataclasses.replace(back, gelu="erf" if family in _ONLY_ERF else config.gelu)
    for key in (*_COMPARED, "gelu"):
        if (own := getattr(config, key)) != (only := getattr(back, key)):
            raise UserError(
                f"This model has model.{key}={own}, and transformers' {CLASSES[family]} has only "
                f"{only}. Pre-train with model.{key}={only} to export."
            )
    return theirs
