"""AdamW and LAMB, with the original's schedule and its rule for weight decay."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from bert_jax.model.encoder import Params

# {"mean": ..., "square": ...}, each laid out as the parameters. Checkpoints hold this plain dict
# and not optax's own states, whose layout changes with the chain and with optax's version.
Moments = dict[str, Params]
# The part of the parameters that is stored with them, and has neither gradients nor moments.
TEACHER = "frozen_teacher"


def trained(params: Params) -> Params:
    return {name: part for name, part in params.items() if name != TEACHER}


def init_moments(params: Params) -> Moments:
    return {name: optax.tree.zeros_like(trained(params)) for name in ("mean", "square")}


def learning_rate(
    settings: ConfigDict, steps: int, step: jax.Array | int, phase_ends: Sequence[int] = ()
) -> jax.Array:
    """The rate of the update after `step` others. With `phase_rates`, each phase starts anew."""
    if not settings.get("phase_rates"):
        return _schedule(settings, settings.warmup, steps, step)
    rate = jnp.zeros(())
    warmups = settings.phase_warmups or [settings.warmup] * len(phase_ends)
    for i, (first, last) in enumerate(itertools.pairwise([0, *phase_ends])):
        if first < last:
            own = _schedule(settings, warmups[i], last - first, step - first)
            rate = jnp.where(step >= first, settings.phase_rates[i] * own, rate)
    return rate


def _schedule(settings: ConfigDict, share: float, steps: int, step: jax.Array | int) -> jax.Array:
    """As in the original, decay counts from step 0, and so has begun when warm-up ends."""
    warmup = int(share * steps)
    decayed = jnp.maximum(1 - step / steps, 0) ** settings.decay_power
    return settings.learning_rate * jnp.where(step < warmup, step / max(warmup, 1), decayed)


def update(
    config: ConfigDict,
    rate: jax.Array,
    step: jax.Array,
    params: Params,
    moments: Moments,
    grads: Params,
) -> tuple[Params, Moments]:
    """One update, at the given rate."""
    settings = config.optimizer
    if settings.clip_norm:
        scale = settings.clip_norm / jnp.maximum(optax.tree.norm(grads), settings.clip_norm)
        grads = optax.tree.scale(scale, grads)
    mean = optax.tree.update_moment(grads, moments["mean"], settings.beta1, 1)
    square = optax.tree.update_moment_per_elem_norm(grads, moments["square"], settings.beta2, 2)
    moments = {"mean": mean, "square": square}
    if settings.bias_correction:
        mean = optax.tree.bias_correction(mean, settings.beta1, step + 1)
        square = optax.tree.bias_correction(square, settings.beta2, step + 1)
    updates = jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + settings.epsilon), mean, square)

    # LayerNorm and biases get neither decay nor LAMB's scaling.
    matrices: Any = jax.tree.map_with_path(
        lambda path, _: path[-1].key not in ("bias", "scale"), params
    )
    stateless = optax.chain(
        optax.add_decayed_weights(settings.weight_decay, matrices),
        optax.masked(optax.scale_by_trust_ratio(), matrices)
        if settings.name == "lamb"
        else optax.identity(),
    )
    updates, _ = stateless.update(updates, stateless.init(params), params)
    updates = jax.tree.map(
        lambda u, share: -rate * share * u, updates, _rate_shares(config, params)
    )
    return optax.apply_updates(params, updates), moments


def _rate_shares(config: ConfigDict, params: Params) -> Params:
    """The heads get the whole rate, and each layer below `layer_decay` times that of the next."""

    def height(name: str) -> int:
        return int(name.rpartition("_")[2]) + 1 if "layer_" in name else 0

    layers = max(map(height, params["encoder"]))

    def share(path: Any, _: Any) -> float:
        if path[0].key != "encoder":
            return 1
        if config.train.get("freeze_encoder"):
            return 0
        return config.optimizer.layer_decay ** (layers + 1 - height(path[1].key))

    return jax.tree.map_with_path(share, params)
