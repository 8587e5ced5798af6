"""Translates between our parameter paths and transformers' tensor names, by a family's table."""

import re
from collections.abc import Iterable, Mapping

import numpy as np
from flax import traverse_util

from bert_jax.families.family import Family
from bert_jax.model.encoder import Params

_TABLES = ("encoder/tokens", "encoder/types", "encoder/positions")


def classifier_of(parts: Iterable[str]) -> str:
    """Which of these heads transformers would keep as `classifier`, if any."""
    return next((part for part in parts if part in ("classifier", "chooser", "tagger")), "")


class Names:
    def __init__(self, family: Family, head: str) -> None:
        """`head` is which of our heads the model's `classifier` is, or "" if that is not known."""
        self._prefix = f"{family.prefix}."
        self._theirs = {**family.modules, head or "classifier": "classifier"}
        if head == "classifier":
            self._theirs |= family.classifier_modules
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        self.decoder = f"{self._theirs.get('mlm/decoder')}.weight"
        self._decoder_bias = f"{self._theirs.get('mlm/decoder')}.bias"

    def ours(self, tensors: Mapping[str, np.ndarray]) -> Params:
        params = {}
        # Of a head's two biases the decoder's is in use, but in ALBERT's release it is all zeros.
        for name, tensor in sorted(tensors.items(), key=lambda item: item[0] == self._decoder_bias):
            if (path := self.our_path(name)) and (path not in params or tensor.any()):
                # torch keeps a kernel as [out, in].
                params[path] = tensor.T if path.endswith("kernel") else tensor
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
        if "decoder" in params.get("mlm", {}):
            tensors[self._decoder_bias] = tensors[self.their_name("mlm/bias")].copy()
        return tensors

    def is_in_encoder(self, name: str) -> bool:
        own = {
            theirs.split(".")[0]
            for ours, theirs in self._theirs.items()
            if ours.startswith("encoder/")
        }
        return name.removeprefix(self._prefix).split(".")[0] in own

    def our_path(self, name: str) -> str | None:
        """None for a tensor that is no parameter of ours, such as a buffer."""
        if name in (self.decoder, self._decoder_bias):
            return "mlm/decoder" if name == self.decoder else "mlm/bias"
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
        if path == "mlm/decoder":
            return self.decoder
        module, _, leaf = path.rpartition("/")
        return f"{_look_up(module, self._theirs)}.{'bias' if leaf == 'bias' else 'weight'}"


def _look_up(module: str, table: Mapping[str, str]) -> str | None:
    layer = re.search(r"(?<=layer[._])\d+", module)
    found = table.get(module.replace(layer[0], "#", 1) if layer else module)
    return found and found.replace("#", layer[0] if layer else "0")
