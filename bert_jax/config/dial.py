"""The modern recipe as a function of the model's width. `configs/modern.py` applies it.

Each rule takes the config, so it follows what the user has set. benchmarks/README.md has the runs
behind the rules, which reach a width of 384. Past that they rest on the papers that are named.
"""

import math
from collections.abc import Mapping

import numpy as np

from bert_jax.config.draft import Draft
from bert_jax.model.config import SIZES

# The size at which the settings were tuned, and the largest at which they are anchored.
_SMALL, _BASE = 128, 768
_SMALL_TOKENS, _BASE_TOKENS = 6.144e6, 1e10
_SMALL_ROWS, _ROW_LENGTH = 32, 128


def width(config: Draft) -> int:
    return config["model.width"] or SIZES[config["model.size"]][1]


def layers(config: Draft) -> int:
    """Between published shapes: BERT's Tiny and Mini, MiniLM, and ModernBERT's Base and Large."""
    return round(_between(config, {128: 2, 256: 4, 384: 6, 768: 22, 1024: 28}))


def heads(config: Draft) -> int:
    """`train.near_start` needs one to look each way, and rotary positions an even width in each."""
    counts = range(max(2, width(config) // 64), 1, -1)
    return next((count for count in counts if width(config) % (2 * count) == 0), counts[0])


def mlp_width(config: Draft) -> int:
    """ModernBERT's two ratios. The smallest models do better in the same time with less."""
    ratio = _between(config, {128: 1, 256: 1.5, 768: 1.5, 1024: 2624 / 1024})
    return 32 * math.ceil(round(ratio * width(config)) / 32)


def vocab_size(config: Draft) -> int:
    """A small model would spend most of its time on a large output layer."""
    return _power_of_two(_between(config, {_SMALL: 4096, _BASE: 32_768}))


def tokens(config: Draft) -> float:
    """A default, not an optimum: minutes on a laptop, and a few hours of a small slice for Base.

    `bert-jax scale` finds the width and the tokens for a budget.
    """
    usual = _between(config, {64: _SMALL_TOKENS / 3, _SMALL: _SMALL_TOKENS, _BASE: _BASE_TOKENS})
    return config["train.tokens"] or usual


def batch_size(config: Draft) -> int:
    """The critical batch grows with the tokens, and hardly with the model (Zhang et al. 2024).

    The power is about the published one half. Under 32 rows, Muon would be most of a step.
    """
    return _power_of_two(_SMALL_ROWS * max(1, tokens(config) / _SMALL_TOKENS) ** 0.56)


def steps(config: Draft) -> int:
    is_long = config["train.phase_batches"]  # A step of the long phases has twice the tokens.
    in_step = batch_size(config) * _ROW_LENGTH * (1.2 if is_long else 1)
    return max(1, int(_rounded(tokens(config) / in_step)))


def init_std(config: Draft) -> float:
    """A layer's output then has the same size at any width."""
    return _rounded(0.06 * _narrowness(config) ** 0.5)


def learning_rate(config: Draft) -> float:
    """Muon's update is scaled by the root of the width, so the rate falls as that (muP).

    It needs no term for the run's length. Marin's rule has the root of the batch, times the tokens
    to the power -0.3, and with `batch_size` the two cancel.

    The embeddings, which Adam trains, take the same rate. They start at `init_std` and are then
    normalised, so that it moves them by the same share at any width. At each width that was tried,
    `optimizer.embedding_factor=3` made no difference.
    """
    return _rounded(1e-2 * _narrowness(config) ** 0.5)


def weight_decay(config: Draft) -> float:
    """Times the rate, it is in proportion to one over the width (arXiv 2512.05620)."""
    return _rounded(0.1 * _narrowness(config) ** 0.5)


def momentum(config: Draft) -> float:
    return _with_budget(config, 0.8, 0.95)


def beta1(config: Draft) -> float:
    return _with_budget(config, 0.8, 0.9)


def beta2(config: Draft) -> float:
    return _with_budget(config, 0.95, 0.98)


def warmup_steps(config: Draft) -> int:
    """A thirty-second of the run (Porian et al. 2024), and 60 steps beat 15 even in a short one.

    It does not follow `train.steps`, so that a branch equals a run that was planned so.
    """
    return max(60, steps(config) // 32)


def decay_share(config: Draft) -> float:
    """A fifth is enough in a long run (Hägele et al. 2024). A short one gains from more."""
    return _rounded(_between(config, {_SMALL: 0.3, _BASE: 0.2}))


def _with_budget(config: Draft, short: float, long: float) -> float:
    """A short run gains from a short memory. Base has Muon's and ModernBERT's usual values."""
    forgetting = _through({_SMALL_TOKENS: 1 - short, _BASE_TOKENS: 1 - long}, tokens(config))
    return round(1 - forgetting, 3)


def _narrowness(config: Draft) -> float:
    """Nothing narrower than 64 has been tried, so the rates and the weights grow no further."""
    return _SMALL / max(width(config), 64)


def _between(config: Draft, by_width: Mapping[float, float]) -> float:
    return _through(by_width, width(config))


def _through(points: Mapping[float, float], x: float) -> float:
    """A power of x from each of these points to the next, and constant beyond them."""
    return float(np.exp(np.interp(math.log(x), np.log([*points]), np.log([*points.values()]))))


def _power_of_two(value: float) -> int:
    return 2 ** round(math.log2(value))


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
