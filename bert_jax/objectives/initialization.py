"""Starting weights that spare a short run the time that it would spend on the plateau."""

import jax
import numpy as np

from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params

# Waves of periods from 4 to 130 tokens, which stand out from embeddings that are drawn at 0.02.
_WAVES, _AMPLITUDE = 8, 0.09
# It gives the token that a head points at about half of the head's weight.
_GAIN = 1.4


def with_biases(params: Params, unigram: jax.Array) -> Params:
    """Every head over the vocabulary starts at the tokens' log frequencies."""
    # Only such a head has a bias and no kernel beside it: it is tied to the embeddings.
    tied = {name for name, part in params.items() if "bias" in part and "kernel" not in part}
    return {k: v | {"bias": unigram} if k in tied else v for k, v in params.items()}


def with_near_attention(params: Params, config: EncoderConfig) -> Params:
    """Positions start as sine waves, and each head of the first layer at a token close by.

    The model stays the paper's: all of this is trained like any other weight.
    """
    size = config.width // config.heads
    frequencies = np.geomspace(1.5, 1.5 / 32, min(_WAVES, min(size, config.table_width) // 2))
    used = 2 * len(frequencies)

    def pointing(ahead: int) -> np.ndarray:
        """One head's kernel, which takes a position's waves to those of `ahead` places later."""
        cos, sin = np.diag(np.cos(ahead * frequencies)), np.diag(np.sin(ahead * frequencies))
        return _GAIN * np.block([[cos, -sin], [sin, cos]]) @ np.eye(used, size)

    params = jax.tree.map(lambda leaf: leaf, params)  # A copy of the dicts.
    for encoder in (params[name] for name in ("encoder", "generator") if name in params):
        if table := encoder.get("positions"):
            angles = np.arange(len(table["embedding"]))[:, None] * frequencies
            waves = _AMPLITUDE * np.hstack([np.sin(angles), np.cos(angles)])
            table["embedding"] = table["embedding"].at[:, :used].set(waves)
        if projection := encoder.get("embedding_projection"):
            projection["kernel"] += np.eye(*projection["kernel"].shape)
        for direction, names in config.stacks.items():
            query, key = (encoder[names[0]]["attention"][name] for name in ("query", "key"))
            heads = len(key["kernel"]) // size
            sides = {"left_to_right": (-1,), "right_to_left": (1,)}.get(direction, (-1, 1))
            aims = [side * far for far in range(1, heads + 1) for side in sides][:heads]
            query["kernel"] = query["kernel"].at[:used].add(np.hstack([pointing(a) for a in aims]))
            key["kernel"] = key["kernel"].at[:used].add(np.tile(pointing(0), heads))
    return params
