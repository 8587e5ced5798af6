"""Writes a source as a Hugging Face folder."""

import logging
from typing import Any

import safetensors.numpy

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.weights import huggingface, sentence_transformers
from bert_jax.weights.locations import WEIGHTS_FILE
from bert_jax.weights.names import Names
from bert_jax.weights.source import Pooling, Source, checked_params
from bert_jax.weights.their_config import CLASSES, their_config

_WITH_POOLER = ("bert", "roberta", "xlm-roberta", "albert")
# The end of the class's name, the parts beside the encoder, and the families that have that class.
# The first that fits is taken.
_ARCHITECTURES = [
    ("ForSequenceClassification", ("classifier", "pooler"), CLASSES),
    ("ForMultipleChoice", ("chooser", "pooler"), CLASSES),
    ("ForTokenClassification", ("tagger",), CLASSES),
    ("ForQuestionAnswering", ("span",), CLASSES),
    ("ForPreTraining", ("mlm", "nsp", "pooler"), ("bert", "albert")),
    ("ForPreTraining", ("detector",), ("electra",)),
    ("ForMaskedLM", ("mlm",), CLASSES),
    ("ForNextSentencePrediction", ("nsp", "pooler"), ("bert",)),
]
_KEPT_NOTES = ("max_length", "context", "null_threshold", "text_columns")

_log = logging.getLogger(__name__)


def export(source: Source, output: paths.PathLike, encoder_only: bool = False) -> str:
    """Gives the name of the class in transformers that it is for."""
    folder, config = paths.absolute(output), source.config
    theirs, found = their_config(config), checked_params(source)
    family = theirs["model_type"]
    fitting = (
        (end, parts)
        for end, parts, families in _ARCHITECTURES
        if set(parts) <= set(found) and family in families and not encoder_only
    )
    kind, parts = next(
        fitting, ("Model", ("pooler",) * (family in _WITH_POOLER and "pooler" in found))
    )
    if not encoder_only and (left := sorted(set(found) - {"encoder", "pooler", *parts})):
        _log.warning("%s has no place for: %s.", CLASSES[family] + kind, ", ".join(left))
    if config.read_layers and kind != "Model":
        raise UserError(
            f"The head of {source.name} reads the layers {config.read_layers} (model.read_layers), "
            "and those of transformers read only the last. Export with --encoder-only."
        )
    params = {part: found[part] for part in ("encoder", *parts)}
    if "classifier" in params and len(params["classifier"]["bias"]) == 1:
        params["classifier"] = _in_own_units(params["classifier"], source)
    head = next((part for part in parts if part in ("classifier", "chooser", "tagger")), "")
    tensors = Names(family, head).theirs(params, prefixed=kind != "Model")

    with paths.exclusive(folder), paths.writing(folder):
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise UserError(f"{folder} is not empty. Name a new folder as --output.")
        (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        settings: dict[str, Any] = {"model_max_length": config.max_positions}
        if config.type_count < 2:
            settings["model_input_names"] = ["input_ids", "attention_mask"]
        if family == "distilbert":
            settings["tokenizer_class"] = "DistilBertTokenizer"
        source.tokenizer.save(folder, **settings)
        if source.pooling != Pooling() and not source.pooling.refusal:
            length = min(source.notes.get("max_length", config.max_positions), config.max_positions)
            sentence_transformers.write_pooling(folder, source.pooling, config.width, length)
        paths.write_json(folder / "config.json", _described(source, theirs, kind))
    if kind == "Model" and family in _WITH_POOLER and not parts:
        _log.warning("It has no pooler. In transformers, load it with add_pooling_layer=False.")
    return CLASSES[family] + kind


def _in_own_units(layer: Params, source: Source) -> Params:
    """A number is learnt standardised, and transformers would not undo that."""
    mean, spread = source.notes.get("target_mean", 0), source.notes.get("target_spread", 1)
    return {"kernel": layer["kernel"] * spread, "bias": layer["bias"] * spread + mean}


def _described(source: Source, theirs: dict[str, Any], kind: str) -> dict[str, Any]:
    name = CLASSES[theirs["model_type"]] + kind
    theirs = {"architectures": [name], "pad_token_id": source.tokenizer.pad_id, **theirs}
    if kind.endswith("Classification") and source.labels:
        theirs["id2label"] = dict(enumerate(source.labels))
        theirs["label2id"] = {label: i for i, label in enumerate(source.labels)}
        theirs |= {"problem_type": "regression"} if len(source.labels) == 1 else {}
    notes = {
        key: source.notes[key] for key in _KEPT_NOTES if key in source.notes and kind != "Model"
    }
    return theirs | {"bert_jax": {"format_version": huggingface.FORMAT_VERSION, "notes": notes}}
