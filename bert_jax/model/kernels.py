"""Fused attention, which never stores the scores: splash on a TPU, and cuDNN's on a GPU.

A kernel is given queries, keys, values and a mask, so it would silently leave out any other term
of the scores. It therefore runs only where every setting that is switched on is listed here. A new
field of `EncoderConfig`, `LayerKind` or `Layout` gets plain attention until it is listed.

Shapes: B rows, L row length, H heads, K width of a head.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from bert_jax.model.config import COMPUTE_FIELDS, EncoderConfig, LayerKind
from bert_jax.model.tuning import KEPT


@dataclasses.dataclass(frozen=True)
class Kernel:
    # The devices on which a run chooses it.
    platform: str
    # What a row's length must be a multiple of.
    tile: int
    # Whether it skips the keys outside a window, or only hides them.
    skips_outside_window: bool


KERNELS = {
    "splash": Kernel("tpu", tile=128, skips_outside_window=True),
    # JAX offers cuDNN's own window only to the left of a token.
    "cudnn": Kernel("gpu", tile=2, skips_outside_window=False),
    # Splash attention in Pallas' interpreter, for tests.
    "interpreted": Kernel("", tile=128, skips_outside_window=True),
}

# Settings that act before or after the softmax attention, which is all that a kernel replaces.
_OUTSIDE_KERNEL = {
    *COMPUTE_FIELDS,
    *("layers", "width", "heads", "mlp_width", "vocab_size", "max_positions", "type_count"),
    *("gelu", "norm_epsilon", "pooler", "read_layers", "dropout", "family", "embedding_width"),
    *("shared_layers", "position_offset", "layer_kinds", "final_norm", "own_decoder"),
    *("position_table", "biases", "first_norm", "summary", "classifier_pooler", "span_mlp"),
    *("norm", "mlp", "rope_theta", "global_weights", "rope_scale", "rope_growth", "rope_length"),
    *("activation", "rms_norm", "embedding_norm", "key_heads", "unbiased"),
    *("family_blocks", "block_settings"),
}
# What the kernels compute, by the mask or because the queries and keys already hold it.
_SUPPORTED_SETTINGS = {"window"}
_SUPPORTED_CHOICES = {
    "positions": ("learned", "rotary"),
    "direction": ("both", "left_to_right", "right_to_left", "two_way"),
}
_SUPPORTED_INPUTS = {"segments", "positions", "starts"}


def unsupported(config: EncoderConfig, kind: LayerKind, training: bool) -> list[str]:
    """The settings of a layer that are switched on, and that no kernel computes."""
    settings = vars(config) | vars(kind) | {"positions": kind.positions or config.positions}
    settings["blocks"] = config.modules.attention  # The others act outside a kernel.
    if not training:
        del settings["attention_dropout"]
    return [
        name
        for name, value in settings.items()
        if value
        and name not in _OUTSIDE_KERNEL | _SUPPORTED_SETTINGS
        and value not in _SUPPORTED_CHOICES.get(name, ())
    ]


def computes(
    config: EncoderConfig, kind: LayerKind, layout: dict[str, Any], training: bool
) -> bool:
    """Whether the config has a kernel, and it computes all of this layer's attention."""
    if not config.kernel or unsupported(config, kind, training):
        return False
    inputs = {name for name, value in layout.items() if value is not None}
    if not kind.global_weights:
        inputs.discard("global_places")
    length = layout["segments"].shape[1]
    return inputs <= _SUPPORTED_INPUTS and length % KERNELS[config.kernel].tile == 0


def attend(
    config: EncoderConfig,
    q_BxLxHxK: jax.Array,
    k_BxLxHxK: jax.Array,
    v_BxLxHxK: jax.Array,
    segments_BxL: jax.Array,
    visible_Bx1xLxL: jax.Array,
    window: int,
) -> jax.Array:
    inputs = q_BxLxHxK * q_BxLxHxK.shape[-1] ** -0.5, k_BxLxHxK, v_BxLxHxK
    if config.kernel == "cudnn":
        return jax.nn.dot_product_attention(
            *inputs, mask=visible_Bx1xLxL, scale=1.0, implementation="cudnn"
        )
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    # Splash attention skips the blocks that a token cannot reach.
    left = 0 if config.direction == "right_to_left" else window or None
    right = 0 if config.direction == "left_to_right" else window or None
    length = segments_BxL.shape[1]
    shape = length, length
    mask = (
        splash.FullMask(shape)
        if left is right is None
        else splash.LocalMask(shape, (left, right), 0)
    )
    blocks = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute")
    sizes: dict[str, Any] = {f"block_{name}": int(np.gcd(length, 512)) for name in blocks}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * config.heads),
        block_sizes=splash.BlockSizes(**sizes, use_fused_bwd_kernel=True),
        residual_checkpoint_name=KEPT,
        interpret=config.kernel == "interpreted",
    )
    segments = splash.SegmentIds(segments_BxL, segments_BxL)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in inputs), segments).swapaxes(1, 2)
