"""Makes one vector of a text's states, as the modules of sentence-transformers do."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import erf, expit

from bert_jax.errors import UserError
from bert_jax.heads.head import Pooling

# From [tokens, width] states, and the tokens' positions from 1, to one vector.
POOLINGS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "mean": lambda states, _: states.mean(0),
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, positions: np.average(states, 0, positions),
    "lasttoken": lambda states, _: states[-1],
}
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
    "GELU": lambda x: x * (1 + erf(x * 0.5**0.5)) / 2,
    "Sigmoid": expit,
    "SiLU": lambda x: x * expit(x),
}


def pooled(mode: str, states: np.ndarray, skipped: int = 0) -> np.ndarray:
    """The first `skipped` tokens, which are a prompt's, are left out."""
    skipped = min(skipped, len(states) - 1)
    positions = np.arange(skipped, len(states)) + 1
    return np.concatenate([POOLINGS[each](states[skipped:], positions) for each in mode.split("+")])


def projected(pooling: Pooling, layers: Mapping[str, Any], vectors: np.ndarray) -> np.ndarray:
    """The steps after pooling, on [texts, width] vectors."""
    for number, step in enumerate([*pooling.steps, *["Normalize"] * pooling.normalize]):
        if step == "Normalize":
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
            continue
        weight, bias = (
            np.asarray(layers[str(number)].get(f"linear.{x}", 0)) for x in ("weight", "bias")
        )
        if weight.shape[1:] != vectors.shape[1:]:
            raise UserError(
                f"A Dense layer has the shape {weight.shape}, and gets {vectors.shape[1]} numbers."
            )
        vectors = ACTIVATIONS[step](vectors @ weight.T + bias)
    return vectors.astype(np.float32)
