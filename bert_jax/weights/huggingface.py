"""Reads Hugging Face folders and Hub models. Only safetensors: nothing is unpickled."""

import tempfile
from typing import Any

import safetensors.numpy
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.config import EncoderConfig
from bert_jax.text.wordpiece import WordPiece
from bert_jax.weights.locations import WEIGHTS_FILE
from bert_jax.weights.names import MODEL_TYPES, Names
from bert_jax.weights.sentence_transformers import read_pooling
from bert_jax.weights.source import Source

# Of what an export keeps under "bert_jax" in config.json.
FORMAT_VERSION = 1

_GELUS = {"gelu": "erf", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}
# Settings that change what the model computes, with the values that we implement.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": MODEL_TYPES,
    "hidden_act": tuple(_GELUS),
    "position_embedding_type": ("absolute",),
    "is_decoder": (False,),
    "tie_word_embeddings": (True,),
}
_DISTILBERT_KEYS = {
    "n_layers": "num_hidden_layers",
    "dim": "hidden_size",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}
# What a model's `classifier` is, by the end of its class name.
_HEADS = {"ForTokenClassification": "tagger", "ForMultipleChoice": "chooser"}


def read_source(name: str, folder: epath.Path, tokenizer: WordPiece) -> Source:
    theirs = paths.read_json(folder / "config.json")
    config, files = encoder_config(theirs, folder / "config.json"), _weight_files(name, folder)
    kind = (theirs.get("architectures") or [""])[0]
    head = next((head for end, head in _HEADS.items() if kind.endswith(end)), "classifier")
    names = Names(theirs.get("model_type", "bert"), head)
    pooling, notes = read_pooling(folder)
    if exported := theirs.get("bert_jax"):
        paths.check_format(folder / "config.json", exported.get("format_version"), FORMAT_VERSION)
        notes |= exported["notes"]
    return Source(
        name,
        config,
        tokenizer,
        lambda: names.ours({k: v for file in files for k, v in _read_tensors(file).items()}),
        _labels(theirs) if kind.endswith("Classification") else (),
        notes,
        names.their_name,
        pooling,
    )


def _weight_files(name: str, folder: epath.Path) -> list[epath.Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not (index := folder / f"{WEIGHTS_FILE}.index.json").exists():
        raise UserError(
            f"{name} has no {WEIGHTS_FILE}. Pickled weights (pytorch_model.bin) are not read: "
            "load the model in transformers and write it again with save_pretrained."
        )
    shards = sorted(set(paths.read_json(index).get("weight_map", {}).values()))
    for shard in shards:
        if "/" in shard or not (folder / shard).exists():
            raise UserError(f"{index} lists {shard}, which is not beside it. Copy the model again.")
    return [folder / shard for shard in shards]


def _labels(theirs: dict[str, Any]) -> tuple[str, ...]:
    count = theirs.get("num_labels", theirs.get("_num_labels", 2))
    named = theirs.get("id2label") or {i: i for i in range(count)}
    return tuple(str(named[i]).removeprefix("LABEL_") for i in sorted(named, key=int))


def encoder_config(theirs: dict[str, Any], file: epath.Path) -> EncoderConfig:
    distilled = theirs.get("model_type") == "distilbert"
    if distilled:
        theirs = {_DISTILBERT_KEYS.get(key, key): value for key, value in theirs.items()}
    for key, values in _SUPPORTED.items():
        if theirs.get(key, values[0]) not in values:
            raise UserError(
                f"{file}: {key} is {theirs[key]!r}, and bert_jax has only "
                f"{', '.join(map(str, values))}. Name a BERT or DistilBERT model."
            )
    try:
        return EncoderConfig(
            layers=theirs["num_hidden_layers"],
            width=theirs["hidden_size"],
            heads=theirs["num_attention_heads"],
            mlp_width=theirs["intermediate_size"],
            vocab_size=theirs["vocab_size"],
            max_positions=theirs.get("max_position_embeddings", 512),
            type_count=0 if distilled else theirs.get("type_vocab_size", 2),
            pooler="relu" if distilled else "tanh",
            gelu=_GELUS[theirs.get("hidden_act", "gelu")],
            norm_epsilon=theirs.get("layer_norm_eps", 1e-12),
        )
    except (KeyError, ValueError, TypeError) as error:
        raise UserError(f"{file} does not describe a BERT: {error!r}. Correct it.") from None


def their_config(config: EncoderConfig) -> dict[str, Any]:
    """The other way round."""
    theirs = {
        "num_hidden_layers": config.layers,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "intermediate_size": config.mlp_width,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_positions,
        "hidden_act": {"erf": "gelu", "tanh": "gelu_pytorch_tanh"}[config.gelu],
    }
    if not config.type_count:
        renamed = {bert: distilbert for distilbert, bert in _DISTILBERT_KEYS.items()}
        return {"model_type": "distilbert"} | {renamed.get(k, k): v for k, v in theirs.items()}
    own = {"type_vocab_size": config.type_count, "layer_norm_eps": config.norm_epsilon}
    return {"model_type": "bert"} | theirs | own


def _read_tensors(file: epath.Path) -> dict[str, Any]:
    try:
        if not paths.is_remote(file):
            return safetensors.numpy.load_file(file)
        with tempfile.TemporaryDirectory() as scratch:  # From bytes, it would not read bfloat16.
            return safetensors.numpy.load_file(file.copy(f"{scratch}/{file.name}"))
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged ({error}). Copy or download it again.") from None
