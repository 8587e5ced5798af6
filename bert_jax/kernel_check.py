"""Picks the fused attention of this hardware, and trusts it only once it has matched the plain."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from bert_jax.data.packing import Arrays, round_up, segment_layout
from bert_jax.model import kernels
from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Encoder, Params
from bert_jax.runtime import compiler, hosts

# Each compiles to other tiles.
_LENGTHS = (128, 512)
# Of a difference's norm, against the plain path's. bfloat16 alone gives about 0.01.
_TOLERANCE = 0.04
_VOCABULARY = 64

_log = logging.getLogger(__name__)


def kernel_for(config: EncoderConfig) -> str:
    """That of the devices, if it computes any of the layers."""
    training = not config.frozen
    if all(kernels.unsupported(config, kind, training) for kind in config.layer_kinds):
        return ""
    platform = config.platform or jax.default_backend()
    names = [name for name, kernel in kernels.KERNELS.items() if kernel.platform == platform]
    return names[0] if names and config.dtype == "bfloat16" else ""


def checked(
    config: EncoderConfig, agreed: Callable[[bool], bool] = hosts.everywhere
) -> EncoderConfig:
    """The config, without its kernel if that fails on any host."""
    if not config.kernel:
        return config
    cause = fault(config)
    if agreed(not cause):
        _log.info("Attention is fused (%s).", config.kernel)
        return config
    cause = cause or "it failed on another host"
    _log.warning("Attention is not fused, since %s failed its check: %s", config.kernel, cause)
    return dataclasses.replace(config, kernel="")


def fault(config: EncoderConfig) -> str:
    """What is wrong with the config's kernel on this host, if anything."""
    # Only in rows that reach past a window does it show whether the kernel keeps to it.
    past_window = round_up(2 * max(kind.window for kind in config.layer_kinds), 128)
    for length in *_LENGTHS[:-1], max(_LENGTHS[-1], past_window):
        try:
            found = differences(config, length)
        except Exception as error:  # A kernel can fail in tracing, in compiling or on the device.
            first_line = str(error).partition("\n")[0]
            return f"{type(error).__name__}: {first_line[:200]}"
        worst = max(found, key=lambda name: np.nan_to_num(found[name], nan=np.inf))
        if not found[worst] < _TOLERANCE:
            return f"it differs from plain attention by {found[worst]:.0%} in {worst}"
    return ""


def differences(config: EncoderConfig, length: int) -> dict[str, float]:
    """Between the two paths of the real encoder, in its states and in each module's gradient.

    The encoder is cut down to one layer of each kind, whose weights are all drawn at random, so
    that a term that starts at zero counts too. A term that the kernel drops has no gradient.
    """
    small = dataclasses.replace(
        config,
        layers=len(config.layer_kinds),
        vocab_size=_VOCABULARY,
        max_positions=max(length, min(config.max_positions, _LENGTHS[-1])),
        read_layers=(),
        frozen=False,
    )
    rng = np.random.default_rng(0)
    batch = _packed_rows(length, rng)
    plain = Encoder(dataclasses.replace(small, kernel=""))
    params = _random_like(jax.eval_shape(plain.init, jax.random.key(0), batch)["params"], rng)
    # Nothing reads padding, which the two paths may order differently.
    real = (batch["segment_ids"] > 0)[..., None]
    cotangent = real * rng.standard_normal((*real.shape[:2], small.output_width), np.float32)

    @functools.partial(jax.jit, static_argnums=0, compiler_options=compiler.options())
    def run(encoder: Encoder, params: Params, batch: Arrays, cotangent: jax.Array) -> Any:
        def states(params: Params) -> jax.Array:
            return jnp.float32(encoder.apply({"params": params}, batch)) * real

        output, backward = jax.vjp(states, params)
        return output, *backward(cotangent)

    def by_name(encoder: Encoder) -> dict[str, np.ndarray]:
        output, gradient = jax.device_get(run(encoder, params, batch, cotangent))
        # A module's weights count together, since the gradient of a key's bias is all rounding.
        modules: dict[str, list[np.ndarray]] = {"the states": [output.ravel()]}
        for path, leaf in traverse_util.flatten_dict(gradient).items():
            module = path[:-1] if path[-1] in ("kernel", "bias", "scale") else path
            modules.setdefault(f"the gradient of {'/'.join(module)}", []).append(leaf.ravel())
        return {name: np.concatenate(leaves) for name, leaves in modules.items()}

    found, expected = by_name(Encoder(small)), by_name(plain)
    norm = np.linalg.norm
    return {
        name: float(norm(found[name] - expected[name]) / norm(expected[name]))
        for name in expected
        if found[name].any() or expected[name].any()
    }


def _packed_rows(length: int, rng: np.random.Generator) -> Arrays:
    """A row of three examples and padding, a row of one, and an empty row."""
    ends = np.array([[0.3, 0.35, 0.9], [1, 1, 1], [0, 0, 0]]) * length
    segments = np.int32(1 + (np.arange(length)[:, None] >= ends[:, None]).sum(-1)) % 4
    tokens = rng.integers(_VOCABULARY, size=segments.shape, dtype=np.int32)
    return {"token_ids": tokens, "type_ids": tokens % 2} | segment_layout(np.asarray(segments), 3)


def _random_like(shapes: Params, rng: np.random.Generator) -> Params:
    """Weights that keep their input's size, so that scores vary enough to show a wrong scale."""

    def draw(path: Any, leaf: Any) -> np.ndarray:
        normal = rng.standard_normal(leaf.shape, np.float32)
        if path[-1] == "kernel":
            return normal / np.float32(leaf.shape[0] ** 0.5)
        return {"scale": 1 + normal / 10, "bias": normal / 10}.get(path[-1], normal)

    return dict(traverse_util.path_aware_map(draw, shapes))
