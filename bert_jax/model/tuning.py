"""Faster ways to write a few operations. Each gives what the plain one gives."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from bert_jax.model.config import EncoderConfig

# Marks the values, beside the dense layers' results, that a scanned layer keeps for its gradient.
KEPT = "kept"
_FEW_ROWS = 64
_MASKED = np.float32(-1e30)


def precision(config: EncoderConfig) -> str | None:
    """Accelerators round the inputs of a float32 matmul unless they are told not to."""
    return "highest" if config.dtype == "float32" else None


def on_cpu(config: EncoderConfig) -> bool:
    return (config.platform or jax.default_backend()) == "cpu"


def flat_matmul(x: jax.Array, kernel: jax.Array, _: Any, precision: Any) -> jax.Array:
    """With one leading axis, a CPU takes the kernel's gradient without transposing a copy first.

    A TPU does better without: it cannot fuse across the reshapes.
    """
    rows = x.reshape(-1, x.shape[-1])
    if x.dtype == jnp.bfloat16:
        flat = checkpoint_name(_narrow_matmul(rows, kernel), KEPT)
    elif len(rows) <= _FEW_ROWS:
        # Each call copies the right side into the processor's order, so that is the small one.
        flat = jax.lax.optimization_barrier(jnp.dot(kernel.T, rows.T, precision=precision)).T
    else:
        flat = jnp.dot(rows, kernel, precision=precision)
    return flat.reshape(*x.shape[:-1], kernel.shape[-1])


def _narrow_product(a: jax.Array, b: jax.Array, axis_of_a: int, axis_of_b: int) -> jax.Array:
    """A CPU uses its bfloat16 instructions only for a float32 result, and operands without `.T`."""
    if axis_of_a == 0 and jax.__version_info__ < (0, 11):  # It would multiply that in float32.
        # Through one axis, the transpose is a real copy, and not only another layout.
        a, axis_of_a = jax.lax.optimization_barrier(a.T.ravel()).reshape(a.shape[::-1]), 1
    axes = ((axis_of_a,), (axis_of_b,)), ((), ())
    return jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32).astype(a.dtype)


@jax.custom_vjp
def _narrow_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """JAX's own gradient of it would multiply in float32."""
    return _narrow_product(x, kernel, 1, 0)


def _narrow_gradients(inputs: tuple[jax.Array, jax.Array], gradient: jax.Array) -> Any:
    x, kernel = inputs
    return _narrow_product(gradient, kernel, 1, 1), _narrow_product(x, gradient, 0, 0)


_narrow_matmul.defvjp(lambda *inputs: (_narrow_matmul(*inputs), inputs), _narrow_gradients)


def _all_but_bias(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, dtype: Any) -> Any:
    return x.astype(dtype), kernel.astype(dtype), bias


class NarrowDense(nn.Dense):
    """For bfloat16 on a CPU, which sums the bias's gradient many times faster in float32."""

    promote_dtype: Any = _all_but_bias

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return super().__call__(inputs).astype(self.dtype)


class LayerNorm(nn.LayerNorm):
    """For a CPU, which sums the scale's gradient many times slower with a leading axis of one."""

    def __call__(self, x: jax.Array, *, mask: Any = None) -> jax.Array:
        if x.ndim < 3 or len(x) > 1 or mask is not None:
            return super().__call__(x, mask=mask)
        return super().__call__(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def length_last(config: EncoderConfig, x_BxLxHxK: jax.Array) -> jax.Array:
    x_BxHxKxL = jnp.moveaxis(x_BxLxHxK, -3, -1)
    # Or a CPU would take its gradient from a transposed copy of all the attention weights.
    return jax.lax.optimization_barrier(x_BxHxKxL) if on_cpu(config) else x_BxHxKxL


def masked(config: EncoderConfig, scores: jax.Array, mask: jax.Array) -> jax.Array:
    # On a CPU, a sum with a whole array joins the kernel of the softmax, and `where` does not.
    if on_cpu(config):
        return scores + jax.lax.optimization_barrier(jnp.where(mask, 0, _MASKED))
    return jnp.where(mask, scores, _MASKED)


def softmax_terms(scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The numerators of the softmax over the last axis, and their sum."""
    top = checkpoint_name(jax.lax.stop_gradient(scores).max(-1), KEPT)
    # The TPU compiler (libtpu 0.0.42) can crash where it fuses the scores' matmul with the next.
    scores = jax.lax.platform_dependent(
        scores, tpu=jax.lax.optimization_barrier, default=lambda x: x
    )
    numerators = jnp.exp(scores - top[..., None])
    return numerators, checkpoint_name(numerators.sum(-1), KEPT)[..., None]
