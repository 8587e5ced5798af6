"""The table between our parameter paths and the names of Hugging Face's models."""

import re
from collections.abc import Mapping

import numpy as np
from flax import traverse_util

from bert_jax.model.encoder import Params

# Ours: (BERT's, DistilBERT's, ALBERT's).
_LAYER = {
    "attention/query": ("attention.self.query", "attention.q_lin", "attention.query"),
    "attention/key": ("attention.self.key", "attention.k_lin", "attention.key"),
    "attention/value": ("attention.self.value", "attention.v_lin", "attention.value"),
    "attention/output": ("attention.output.dense", "attention.out_lin", "attention.dense"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm", "attention.LayerNorm"),
    "mlp_in": ("intermediate.dense", "ffn.lin1", "ffn"),
    "mlp_out": ("output.dense", "ffn.lin2", "ffn_output"),
    "mlp_norm": ("output.LayerNorm", "output_layer_norm", "full_layer_layer_norm"),
}


def _layers(column: int, place: str) -> dict[str, str]:
    """A layer's number takes the place of each #."""
    return {f"encoder/layer_#/{ours}": f"{place}.{row[column]}" for ours, row in _LAYER.items()}


def _mlm(bias: str, transform: str, norm: str) -> dict[str, str]:
    return {"mlm": bias, "mlm/transform": transform, "mlm/norm": norm}


_BERT = {
    "encoder/tokens": "embeddings.word_embeddings",
    "encoder/types": "embeddings.token_type_embeddings",
    "encoder/positions": "embeddings.position_embeddings",
    "encoder/embedding_norm": "embeddings.LayerNorm",
    **_layers(0, "encoder.layer.#"),
    "pooler": "pooler.dense",
    **_mlm(*(f"cls.predictions{end}" for end in ("", ".transform.dense", ".transform.LayerNorm"))),
    "nsp": "cls.seq_relationship",
    "span": "qa_outputs",
}
_ROBERTA = _BERT | _mlm("lm_head", "lm_head.dense", "lm_head.layer_norm")
_MODULES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "albert": {
        **_BERT,
        **_layers(2, "encoder.albert_layer_groups.0.albert_layers.0"),
        **_mlm("predictions", "predictions.dense", "predictions.LayerNorm"),
        "encoder/embedding_projection": "encoder.embedding_hidden_mapping_in",
        "pooler": "pooler",
        "nsp": "sop_classifier.classifier",
    },
    "distilbert": {
        **_BERT,
        **_layers(1, "transformer.layer.#"),
        **_mlm("vocab_projector", "vocab_transform", "vocab_layer_norm"),
        "pooler": "pre_classifier",
    },
    "electra": {
        **_BERT,
        **_mlm(
            "generator_lm_head", "generator_predictions.dense", "generator_predictions.LayerNorm"
        ),
        "encoder/embedding_projection": "embeddings_project",
        "pooler": "sequence_summary.summary",
        "detector/transform": "discriminator_predictions.dense",
        "detector/output": "discriminator_predictions.dense_prediction",
    },
}
MODEL_TYPES = tuple(_MODULES)
# In these, a sequence classifier keeps the pooler's weights as its own.
_OWN_POOLER = ("roberta", "xlm-roberta", "electra")
_TABLES = ("encoder/tokens", "encoder/types", "encoder/positions")


class Names:
    def __init__(self, model_type: str, head: str) -> None:
        """`head` is which of our heads the model's `classifier` is, or "" if that is not known."""
        self._prefix = f"{model_type.removeprefix('xlm-')}."
        self._theirs = _MODULES[model_type] | {head or "classifier": "classifier"}
        if head == "classifier" and model_type in _OWN_POOLER:
            self._theirs |= {"pooler": "classifier.dense", head: "classifier.out_proj"}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}

    def ours(self, tensors: Mapping[str, np.ndarray]) -> Params:
        params = {}
        for name, tensor in tensors.items():
            if path := self.our_path(name):
                params[path] = (
                    tensor.T if path.endswith("kernel") else tensor
                )  # torch has [out, in].
        return traverse_util.unflatten_dict(params, sep="/")

    def theirs(self, params: Params, prefixed: bool) -> dict[str, np.ndarray]:
        """A model with a head keeps its encoder under a prefix, and that encoder's pooler too."""
        tensors = {}
        for path, leaf in traverse_util.flatten_dict(params, sep="/").items():
            name = self.their_name(path)
            if prefixed and (path.startswith("encoder/") or name.startswith("pooler.")):
                name = self._prefix + name
            tensors[name] = np.ascontiguousarray(
                leaf.T if path.endswith("kernel") else leaf, "float32"
            )
        return tensors

    def our_path(self, name: str) -> str | None:
        """None for a tensor that is no parameter of ours, such as a buffer or a tied copy."""
        module, _, leaf = name.removeprefix(self._prefix).rpartition(".")
        path = _look_up(module, self._ours)
        if path is not None and leaf in ("bias", "beta"):
            return f"{path}/bias"
        if path is None or path == "mlm" or leaf not in ("weight", "gamma"):
            return None
        if path in _TABLES:
            return f"{path}/embedding"
        return f"{path}/scale" if path.endswith("norm") else f"{path}/kernel"

    def their_name(self, path: str) -> str:
        module, _, leaf = path.rpartition("/")
        return f"{_look_up(module, self._theirs)}.{'bias' if leaf == 'bias' else 'weight'}"


def _look_up(module: str, table: Mapping[str, str]) -> str | None:
    layer = re.search(r"(?<=layer[._])\d+", module)
    found = table.get(module.replace(layer[0], "#", 1) if layer else module)
    return found and found.replace("#", layer[0] if layer else "0")
