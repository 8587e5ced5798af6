"""A model's weights as inference keeps them: rounded and laid out once, and on every device."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.roles import TEACHER, roles
from bert_jax.model.tuning import on_cpu
from bert_jax.runtime import compiler
from bert_jax.storage.source import Source, checked_params

_MOST_MODELS = 256


class _Transposed(NamedTuple):
    """A kernel as [outputs, inputs], which a CPU multiplies faster in float32.

    In bfloat16 it would not use its instructions for that type.
    """

    array: jax.Array


def on_device(source: Source, config: EncoderConfig) -> Params:
    """Some leaves are of a kind that only `plain` and `apply` read."""
    leaves, tree = jax.tree.flatten(
        {k: v for k, v in checked_params(source).items() if k != TEACHER}
    )
    # One by one, so that the host never has them all twice.
    for i, role in enumerate(jax.tree.leaves(roles(jax.tree.unflatten(tree, leaves), config))):
        is_turned = role.is_encoder_kernel and on_cpu(config) and config.dtype == "float32"
        dtype = jnp.dtype(config.dtype if role.is_encoder_kernel else "float32")
        array = jax.device_put(np.asarray(leaves[i].T if is_turned else leaves[i], dtype))
        leaves[i] = _Transposed(array) if is_turned else array
        array.block_until_ready()
    return jax.tree.unflatten(tree, leaves)


def plain(params: Params) -> Params:
    """Inside a compiled function this costs nothing."""

    def is_turned(node: Any) -> bool:
        return isinstance(node, _Transposed)

    return jax.tree.map(lambda x: x.array.T if is_turned(x) else x, params, is_leaf=is_turned)


def apply(model: nn.Module, params: Params, *inputs: Any) -> Any:
    return _compiled(model, None)(params, *inputs)


@functools.lru_cache(maxsize=_MOST_MODELS)
def _compiled(model: nn.Module, mesh: Mesh | None) -> Callable[..., jax.Array]:
    """With a mesh, each device takes its share of the rows."""

    def forward(params: Params, *inputs: Any) -> jax.Array:
        output: Any = model.apply({"params": plain(params)}, *inputs)
        return output.astype(jnp.float32)

    def by_rows(params: Params, *inputs: Any) -> jax.Array:
        specs = jax.P(), *[jax.P("rows")] * len(inputs)
        shared = jax.shard_map(mesh=mesh, in_specs=specs, out_specs=jax.P("rows"), check_vma=False)
        return shared(forward)(params, *inputs)

    return jax.jit(by_rows if mesh else forward, compiler_options=compiler.options())


class Replicas:
    """Copies on all of this host's devices, made when a job first needs more than one device."""

    def __init__(self) -> None:
        self.mesh = Mesh(np.array(jax.local_devices()), ("rows",))
        self._leaves: list[Any] = []
        self._copies: Params = {}

    def of(self, params: Params) -> Params:
        leaves = jax.tree.leaves(params)  # Their owner may have replaced some.
        if len(leaves) != len(self._leaves) or any(map(operator.is_not, leaves, self._leaves)):
            self._leaves = leaves
            self._copies = jax.device_put(params, jax.NamedSharding(self.mesh, jax.P()))
        return self._copies

    def apply(self, model: nn.Module, copies: Params, batch: Batch, *more: Any) -> jax.Array:
        inputs = jax.device_put((batch, *more), jax.NamedSharding(self.mesh, jax.P("rows")))
        return _compiled(model, self.mesh)(copies, *inputs)
