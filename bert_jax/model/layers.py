"""Flax's basic layers, with BERT's settings in place of Flax's defaults."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.model import tuning
from bert_jax.model.config import EncoderConfig

INIT_STD = 0.02
INIT = nn.initializers.truncated_normal(stddev=INIT_STD)


def dense(
    config: EncoderConfig,
    width: int,
    name: str,
    bias: bool | None = None,
    module: type | None = None,
) -> nn.Dense:
    """A dense layer in the config's precision. Unless `bias` says, the config says if it has one.

    `module` is a subclass of `nn.Dense` to make it of.
    """
    is_narrow = config.dtype == "bfloat16" and tuning.on_cpu(config)
    return (module or (tuning.NarrowDense if is_narrow else nn.Dense))(
        width,
        use_bias=config.biases if bias is None else bias,
        dtype=config.dtype,
        precision=tuning.precision(config),
        kernel_init=INIT,
        dot_general=tuning.flat_matmul if tuning.on_cpu(config) else None,
        name=name,
    )


def layer_dense(config: EncoderConfig, width: int, name: str) -> nn.Dense:
    """One inside a layer of the encoder, where the config may have a module for it."""
    bias = config.biases and name not in config.unbiased
    return dense(config, width, name, bias, config.modules.dense)


def layer_norm(config: EncoderConfig, name: str) -> nn.LayerNorm | nn.RMSNorm:
    if config.rms_norm:
        return nn.RMSNorm(config.norm_epsilon, config.dtype, name=name)
    # Flax's fast variance cancels to nothing on a large, nearly constant input.
    return (tuning.LayerNorm if tuning.on_cpu(config) else nn.LayerNorm)(
        config.norm_epsilon,
        config.dtype,
        use_bias=config.biases,
        use_fast_variance=False,
        name=name,
    )


def gelu(config: EncoderConfig, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    if config.gelu == "tanh":
        return jax.nn.gelu(wide, approximate=True).astype(x.dtype)
    # jax.nn.gelu goes through erfc, which costs several times as much as erf.
    return (0.5 * wide * (1 + jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def activated(config: EncoderConfig, x: jax.Array) -> jax.Array:
    if config.activation == "silu":
        return jax.nn.silu(x.astype(jnp.float32)).astype(x.dtype)
    return gelu(config, x)


def gather(x: jax.Array, places: jax.Array | None) -> jax.Array:
    """Picks [rows, n] places along the second axis of `x`, each in its own row. None picks all."""
    if places is None:
        return x
    return jnp.take_along_axis(
        x, places.reshape(places.shape + (1,) * (x.ndim - 2)), 1, mode="clip"
    )
