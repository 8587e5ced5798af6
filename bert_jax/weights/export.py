"""Writes a source as a Hugging Face folder."""

import logging
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params
from bert_jax.model.heads import MaskedLM
from bert_jax.text.wordpiece import SETTINGS_FILE
from bert_jax.weights import huggingface, sentence_transformers
from bert_jax.weights.locations import WEIGHTS_FILE
from bert_jax.weights.names import Names
from bert_jax.weights.source import Pooling, Source, take_params

# The end of the class's name, and the parts beside the encoder. The first that fits is taken.
_ARCHITECTURES = {
    "ForSequenceClassification": ("classifier", "pooler"),
    "ForMultipleChoice": ("chooser", "pooler"),
    "ForTokenClassification": ("tagger",),
    "ForQuestionAnswering": ("span",),
    "ForPreTraining": ("mlm", "nsp", "pooler"),
    "ForMaskedLM": ("mlm",),
    "ForNextSentencePrediction": ("nsp", "pooler"),
}
_KEPT_NOTES = ("max_length", "context", "null_threshold", "text_columns")

_log = logging.getLogger(__name__)


def export(source: Source, output: paths.PathLike, encoder_only: bool = False) -> str:
    """Gives the name of the class in transformers that it is for."""
    folder, config = paths.absolute(output), source.config
    family = _family(config)
    found = _checked(source)
    fitting = (end for end, parts in _ARCHITECTURES.items() if set(parts) <= set(found))
    kind = "Model" if encoder_only else next(fitting, "Model")
    if (family, kind) == ("DistilBert", "ForPreTraining"):
        _log.warning("transformers' DistilBERT has no next-sentence head, so it is left out.")
        kind = "ForMaskedLM"
    if config.read_layers and kind != "Model":
        raise UserError(
            f"The head of {source.name} reads the layers {config.read_layers} (model.read_layers), "
            "and those of transformers read only the last. Export with --encoder-only."
        )
    parts = _ARCHITECTURES.get(kind, ("pooler",) * (family == "Bert" and "pooler" in found))
    params = {part: found[part] for part in ("encoder", *parts)}
    if "classifier" in params and len(params["classifier"]["bias"]) == 1:
        params["classifier"] = _in_own_units(params["classifier"], source)
    head = next((part for part in parts if part in ("chooser", "tagger")), "classifier")
    tensors = Names(family.lower(), head).theirs(params, prefixed=kind != "Model")

    with paths.exclusive(folder), paths.writing(folder):
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise UserError(f"{folder} is not empty. Name a new folder as --output.")
        (folder / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        source.tokenizer.save(folder)
        settings = paths.read_json(folder / SETTINGS_FILE)
        settings |= {
            "tokenizer_class": f"{family}Tokenizer",
            "model_max_length": config.max_positions,
        }
        paths.write_json(folder / SETTINGS_FILE, settings)
        if source.pooling != Pooling() and not source.pooling.refusal:
            length = min(source.notes.get("max_length", config.max_positions), config.max_positions)
            sentence_transformers.write_pooling(folder, source.pooling, config.width, length)
        paths.write_json(folder / "config.json", _their_config(source, family, kind))
    if kind == "Model" and family == "Bert" and not parts:
        _log.warning("It has no pooler. In transformers, load it with add_pooling_layer=False.")
    return family + kind


def _family(config: EncoderConfig) -> str:
    if config.positions != "learned":
        raise UserError(
            f"This model has model.positions={config.positions}, and transformers' BERT has only "
            "learned positions. Pre-train with model.positions=learned to export."
        )
    return "Bert" if config.type_count else "DistilBert"


def _checked(source: Source) -> Params:
    found, ids = source.read_params(), np.zeros((1, 1), np.int32)
    batch = dict.fromkeys(("token_ids", "type_ids", "positions", "segment_ids", "mlm_places"), ids)
    expected = jax.eval_shape(MaskedLM(source.config).init, jax.random.key(0), batch)["params"]
    return found | take_params(source, found, expected)[0]


def _in_own_units(layer: Params, source: Source) -> Params:
    """A number is learnt standardised, and transformers would not undo that."""
    mean, spread = source.notes.get("target_mean", 0), source.notes.get("target_spread", 1)
    return {"kernel": layer["kernel"] * spread, "bias": layer["bias"] * spread + mean}


def _their_config(source: Source, family: str, kind: str) -> dict[str, Any]:
    theirs = {"architectures": [family + kind], **huggingface.their_config(source.config)}
    theirs["pad_token_id"] = next(
        (i for i, t in enumerate(source.tokenizer.vocab) if t == "[PAD]"), 0
    )
    if kind.endswith("Classification") and source.labels:
        theirs["id2label"] = dict(enumerate(source.labels))
        theirs["label2id"] = {label: i for i, label in enumerate(source.labels)}
        theirs |= {"problem_type": "regression"} if len(source.labels) == 1 else {}
    notes = {
        key: source.notes[key] for key in _KEPT_NOTES if key in source.notes and kind != "Model"
    }
    return theirs | {"bert_jax": {"format_version": huggingface.FORMAT_VERSION, "notes": notes}}
