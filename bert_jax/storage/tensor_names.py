"""Translates between our parameter paths and transformers' tensor names, by a family's table."""

import re
from collections.abc import Collection, Mapping

import numpy as np
from flax import traverse_util

from bert_jax.families.family import Family
from bert_jax.model.encoder import Params

# Any other module that lies right under the encoder is a table.
_NOT_TABLE = re.compile(r"(?!encoder/\w+$)|.*(norm|projection)$")


class Names:
    def __init__(self, family: Family, parts: Collection[str]) -> None:
        """`parts` are those of the model's class beside the encoder, where that is known."""
        self._prefix, self._fused = f"{family.prefix}.", family.fused
        self._pooler_in_encoder = family.pooler_in_encoder
        # transformers keeps any of these heads as `classifier`.
        head = next((part for part in parts if part in ("classifier", "chooser", "tagger")), "")
        own = {} if "span" in parts else {head or "classifier": "classifier"}
        self._theirs = {**family.modules, **own}
        self._theirs |= family.classifier_modules if head == "classifier" else {}
        self._theirs |= family.pooler_modules if "pooler" in parts else {}
        self._ours = {theirs: ours for ours, theirs in self._theirs.items()}
        # A classifier with a pooler of its own may still hold the encoder's.
        pooler = family.modules.get("pooler")
        self._idle = () if pooler in self._ours else (f"{pooler}.weight", f"{pooler}.bias")
        self.decoder = f"{self._theirs.get('mlm/decoder')}.weight"
        self._decoder_bias = f"{self._theirs.get('mlm/decoder')}.bias"

    def ours(self, tensors: Mapping[str, np.ndarray]) -> Params:
        params, tensors = {}, dict(tensors)
        for name in list(tensors):
            if parts := self._parts(name):
                tensors |= zip(parts, np.array_split(tensors.pop(name), len(parts)), strict=True)
        # Of a head's two biases the decoder's is in use, but in ALBERT's release it is all zeros.
        for name, tensor in sorted(tensors.items(), key=lambda item: item[0] == self._decoder_bias):
            if (path := self.param_path(name)) and (path not in params or tensor.any()):
                # torch keeps a kernel as [out, in].
                params[path] = tensor.T if path.endswith("kernel") else tensor
        return traverse_util.unflatten_dict(params, sep="/")

    def theirs(self, params: Params, prefixed: bool) -> dict[str, np.ndarray]:
        """A model with a head keeps its encoder under a prefix, and that encoder's pooler too."""
        tensors = {}
        for path, leaf in traverse_util.flatten_dict(params, sep="/").items():
            name = self.hf_name(path)
            is_pooler = self._pooler_in_encoder and name.startswith("pooler.")
            if prefixed and (path.startswith("encoder/") or is_pooler):
                name = self._prefix + name
            tensors[name] = np.ascontiguousarray(
                leaf.T if path.endswith("kernel") else leaf, "float32"
            )
        for whole, (first, *_) in self._fused.items():
            for name in [x.replace(f"{first}.", f"{whole}.") for x in tensors if f"{first}." in x]:
                tensors[name] = np.concatenate([tensors.pop(part) for part in self._parts(name)])
        if {"decoder", "bias"} <= params.get("mlm", {}).keys():
            tensors[self._decoder_bias] = tensors[self.hf_name("mlm/bias")].copy()
        return tensors

    def _parts(self, name: str) -> list[str]:
        """The names of a fused tensor's parts. Any other has none."""
        whole = next((whole for whole in self._fused if f"{whole}." in name), "")
        return [name.replace(f"{whole}.", f"{part}.") for part in self._fused.get(whole, ())]

    def is_idle(self, name: str) -> bool:
        return name.removeprefix(self._prefix) in self._idle

    def is_in_encoder(self, name: str) -> bool:
        own = {
            theirs.split(".")[0]
            for ours, theirs in self._theirs.items()
            if ours.startswith("encoder/")
        }
        return name.removeprefix(self._prefix).split(".")[0] in own

    def param_path(self, name: str) -> str | None:
        """None for a tensor that is no parameter of ours, such as a buffer."""
        if name in (self.decoder, self._decoder_bias):
            return "mlm/decoder" if name == self.decoder else "mlm/bias"
        name = next(iter(self._parts(name)), name)
        module, _, leaf = name.removeprefix(self._prefix).rpartition(".")
        path = _look_up(module, self._ours)
        if path is not None and leaf in ("bias", "beta"):
            return f"{path}/bias"
        if path is None or path == "mlm" or leaf not in ("weight", "gamma"):
            return None
        if not _NOT_TABLE.match(path):
            return f"{path}/embedding"
        return f"{path}/scale" if path.endswith("norm") else f"{path}/kernel"

    def hf_name(self, path: str) -> str:
        if path == "mlm/decoder":
            return self.decoder
        module, _, leaf = path.rpartition("/")
        return f"{_look_up(module, self._theirs)}.{'bias' if leaf == 'bias' else 'weight'}"


def _look_up(module: str, table: Mapping[str, str]) -> str | None:
    layer = re.search(r"((?<=layer[._])|(?<=\blayers\.))\d+", module)
    found = table.get(module.replace(layer[0], "#", 1) if layer else module)
    return found and found.replace("#", layer[0] if layer else "0")
