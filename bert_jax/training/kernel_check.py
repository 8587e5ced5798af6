"""Picks the fused attention of this hardware, and trusts it only once it has matched the plain."""

import dataclasses
import functools
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bert_jax.data.packing import segment_layout
from bert_jax.model import kernels
from bert_jax.model.attention import Attention
from bert_jax.model.config import EncoderConfig
from bert_jax.model.patterns import Layout
from bert_jax.runtime import hosts

_KERNELS = {"tpu": "splash", "gpu": "cudnn"}
# Each compiles to other tiles.
_LENGTHS = (128, 512)
# Of the difference's norm, against the plain path's. bfloat16 alone gives under 0.01.
_TOLERANCE = 0.03

_log = logging.getLogger(__name__)


def kernel_for(config: EncoderConfig) -> str:
    """The kernel that the settings allow, if any."""
    allowed = config.dtype == "bfloat16" and kernels.allowed(config, training=not config.frozen)
    return _KERNELS.get(config.platform or jax.default_backend(), "") if allowed else ""


def checked(config: EncoderConfig) -> EncoderConfig:
    """The config, without its kernel if that fails on any host."""
    if not config.kernel:
        return config
    fault = _fault(config)
    if hosts.everywhere(not fault):
        _log.info("Attention is fused (%s).", config.kernel)
        return config
    cause = fault or "it failed on another host"
    _log.warning("Attention is not fused, since %s failed its check: %s", config.kernel, cause)
    return dataclasses.replace(config, kernel="")


def _fault(config: EncoderConfig) -> str:
    try:
        worst = np.max([difference(config, length) for length in _LENGTHS])
    except Exception as error:  # A kernel can fail in tracing, in compiling or on the device.
        first_line = str(error).partition("\n")[0]
        return f"{type(error).__name__}: {first_line[:200]}"
    return "" if worst < _TOLERANCE else f"it differs from plain attention by {worst:.1%}"


def difference(config: EncoderConfig, length: int) -> float:
    """Between the two paths on packed rows, in the output or in the input's gradient."""
    ends = np.array([[0.3, 0.35, 0.9], [1, 1, 1], [0, 0, 0]]) * length
    segments = (1 + (np.arange(length)[:, None] >= ends[:, None]).sum(-1)) % 4
    arrays = segments, segment_layout(segments, 3)["positions"]
    context = Layout(*map(jnp.asarray, arrays)), None, None
    # Large inputs give sharp weights, in which a wrong mask or scale shows.
    size = 70 / config.width**0.5
    x, slope = np.random.default_rng(0).normal(0, size, (2, *segments.shape, config.width))

    @functools.partial(jax.jit, static_argnums=0)
    def run(kernel: str, x: jax.Array, slope: jax.Array) -> Any:
        own = dataclasses.replace(config, kernel=kernel, direction=next(iter(config.stacks)))
        attention = Attention(own, max(config.layer_kinds, key=lambda kind: kind.window))
        params = attention.init(jax.random.key(0), x, *context)
        y, pull = jax.vjp(lambda x: attention.apply(params, x, *context), x)
        # Nothing reads padding, which the two paths may order differently.
        real = (segments > 0)[..., None]
        return jnp.float32(y * real), *pull(jnp.astype(slope * real, config.dtype))

    fused, plain = (run(kernel, x, slope) for kernel in (config.kernel, ""))
    norm = optax.tree.norm
    return float(np.max([norm(a - b) / norm(b) for a, b in zip(fused, plain, strict=True)]))
