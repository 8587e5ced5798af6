"""Starting weights that spare a short run the time that it would spend on the plateau."""

import jax
import numpy as np

from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params
from bert_jax.model.layers import INIT_STD
from bert_jax.model.roles import Role, roles

# Waves of periods from 4 to 130 tokens, which stand out from embeddings that are drawn at 0.02.
_WAVES, _AMPLITUDE = 8, 0.09
# It gives the token that a head points at about half of the head's weight.
_GAIN = 1.4
# Without a position table, this share of every embedding's energy is a constant.
_CONSTANT_SHARE = 0.2
# And the first layer passes on what it attends to, by this multiple of the identity in two kernels.
_PASSING = 0.7


def with_biases(params: Params, unigram: jax.Array) -> Params:
    """Every head over the vocabulary starts at the tokens' log frequencies."""
    # Such a head has no kernel beside its bias: it is tied to the embeddings.
    heads = {k: v for k, v in params.items() if isinstance(v, dict) and "kernel" not in v}
    tied = {name for name, part in heads.items() if np.shape(part.get("bias", 0)) == unigram.shape}
    return {k: v | {"bias": unigram} if k in tied else v for k, v in params.items()}


def with_std(params: Params, config: EncoderConfig, std: float) -> Params:
    def scaled(leaf: jax.Array, role: Role) -> jax.Array:
        return leaf * (std / INIT_STD) if role.is_matrix else leaf

    return jax.tree.map(scaled, params, roles(params, config))


def with_near_attention(params: Params, config: EncoderConfig) -> Params:
    """Each head of the first layer starts at a token close by, and any positions as sine waves.

    The architecture does not change: all of this is trained like any other weight.
    """
    size = config.width // config.heads
    frequencies = np.geomspace(1.5, 1.5 / 32, min(_WAVES, min(size, config.table_width) // 2))
    is_rotary = not config.position_table and "rotary" in config.attention_positions
    used = 1 if is_rotary else 2 * len(frequencies)

    def pointing(ahead: int) -> np.ndarray:
        """One head's kernel, which takes a position's waves to those of `ahead` places later."""
        if is_rotary:
            return _turned(config, ahead)[None]
        cos, sin = np.diag(np.cos(ahead * frequencies)), np.diag(np.sin(ahead * frequencies))
        return _GAIN * np.block([[cos, -sin], [sin, cos]]) @ np.eye(used, size)

    params = jax.tree.map(lambda leaf: leaf, params)  # A copy of the dicts.
    for encoder in (params[name] for name in ("encoder", "generator") if name in params):
        if table := encoder.get("positions"):
            angles = np.arange(len(table["embedding"]))[:, None] * frequencies
            waves = _AMPLITUDE * np.hstack([np.sin(angles), np.cos(angles)])
            table["embedding"] = table["embedding"].at[:, :used].set(waves)
        if is_rotary:
            tokens = encoder["tokens"]["embedding"]
            energy = config.table_width * tokens.var() * _CONSTANT_SHARE / (1 - _CONSTANT_SHARE)
            encoder["tokens"]["embedding"] = tokens.at[:, 0].set(energy**0.5)
        if projection := encoder.get("embedding_projection"):
            projection["kernel"] += np.eye(*projection["kernel"].shape)
        for direction, names in () if config.modules.attention else config.stacks.items():
            query, key = (encoder[names[0]]["attention"][name] for name in ("query", "key"))
            heads = len(key["kernel"]) // size
            sides = {"left_to_right": (-1,), "right_to_left": (1,)}.get(direction, (-1, 1))
            aims = [side * far for far in range(1, heads + 1) for side in sides][:heads]
            query["kernel"] = query["kernel"].at[:used].add(np.hstack([pointing(a) for a in aims]))
            key["kernel"] = key["kernel"].at[:used].add(np.tile(pointing(0), heads))
            for name in ("value", "output") if is_rotary else ():
                own = encoder[names[0]]["attention"][name]
                own["kernel"] += _PASSING * np.eye(len(own["kernel"]))
    return params


def _turned(config: EncoderConfig, ahead: int) -> np.ndarray:
    """What a head makes of the constant: its fastest rotary pairs, turned `ahead` positions on."""
    half = config.width // config.heads // 2
    angles = ahead / config.kind_of(0).rope_theta ** (np.arange(half) / half)
    size = _GAIN * (2 * half) ** 0.25 / (_CONSTANT_SHARE * config.table_width) ** 0.5
    return size * np.tile(np.arange(half) < _WAVES, 2) * np.hstack([np.cos(angles), np.sin(angles)])
