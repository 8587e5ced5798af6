"""The table between our parameter paths and the names of Hugging Face's models."""

import re
from collections.abc import Mapping

import numpy as np
from flax import traverse_util

from bert_jax.model.encoder import Params

# Ours: (BERT's, DistilBERT's). "#" is a layer's number.
_LAYER = {
    "attention/query": ("attention.self.query", "attention.q_lin"),
    "attention/key": ("attention.self.key", "attention.k_lin"),
    "attention/value": ("attention.self.value", "attention.v_lin"),
    "attention/output": ("attention.output.dense", "attention.out_lin"),
    "attention_norm": ("attention.output.LayerNorm", "sa_layer_norm"),
    "mlp_in": ("intermediate.dense", "ffn.lin1"),
    "mlp_out": ("output.dense", "ffn.lin2"),
    "mlp_norm": ("output.LayerNorm", "output_layer_norm"),
}
_MODULES = {
    "encoder/tokens": ("embeddings.word_embeddings",) * 2,
    "encoder/types": ("embeddings.token_type_embeddings",) * 2,
    "encoder/positions": ("embeddings.position_embeddings",) * 2,
    "encoder/embedding_norm": ("embeddings.LayerNorm",) * 2,
    **{
        f"encoder/layer_#/{ours}": (f"encoder.layer.#.{bert}", f"transformer.layer.#.{distilbert}")
        for ours, (bert, distilbert) in _LAYER.items()
    },
    "pooler": ("pooler.dense", "pre_classifier"),
    "mlm": ("cls.predictions", "vocab_projector"),
    "mlm/transform": ("cls.predictions.transform.dense", "vocab_transform"),
    "mlm/norm": ("cls.predictions.transform.LayerNorm", "vocab_layer_norm"),
    "nsp": ("cls.seq_relationship",) * 2,
    "span": ("qa_outputs",) * 2,
}
MODEL_TYPES = ("bert", "distilbert")
_TABLES = ("encoder/tokens", "encoder/types", "encoder/positions")


class Names:
    def __init__(self, model_type: str, head: str) -> None:
        """`head` is which of our heads the model's `classifier` is."""
        column = MODEL_TYPES.index(model_type)
        self._prefix = f"{model_type}."
        self._theirs = {ours: both[column] for ours, both in _MODULES.items()} | {
            head: "classifier"
        }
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
        """A model with a head keeps its encoder under a prefix, and BERT its pooler too."""
        inner = ("encoder/", "pooler/") if self._prefix == "bert." else ("encoder/",)
        tensors = {}
        for path, leaf in traverse_util.flatten_dict(params, sep="/").items():
            name = self._prefix * (prefixed and path.startswith(inner)) + self.their_name(path)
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
    return found.replace("#", layer[0]) if found and layer else found
