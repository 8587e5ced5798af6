"""Runs an encoder's layers as one compiled loop, which compiles sooner and takes less memory."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from bert_jax.model.attention import Layout
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.tuning import KEPT


def scan_layers(
    c: EncoderConfig,
    layers: Sequence[Any],
    weights: Sequence[dict[str, Any]],
    x: jax.Array,
    layout: Layout,
    seeds: Sequence[Seeds],
) -> list[jax.Array]:
    """Each layer's states. `layers` has a module of each kind, which `weights` go through in turn.

    The weights are stacked only here, so that they are stored and updated by layer.
    """

    def one_period(x: jax.Array, inputs: Any) -> Any:
        states = []
        for layer, (layer_weights, layer_seeds) in zip(layers, inputs, strict=True):
            x = layer.apply({"params": layer_weights or weights[0]}, x, layout, None, layer_seeds)
            states.append(x)
        return x, states if c.read_layers else None

    # A loop would store every value that the backward pass reads, masks and attention weights
    # too. It is quicker to keep only the results of the matmuls, and compute the rest again.
    policies = jax.checkpoint_policies
    kept = policies.save_from_both_policies(
        policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(KEPT)
    )
    step = jax.checkpoint(one_period, prevent_cse=False, policy=None if c.remat else kept)
    each = [(None if c.shared_layers else w, s) for w, s in zip(weights, seeds, strict=True)]
    period = len(layers)
    periods = [each[first : first + period] for first in range(0, len(each), period)]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *periods)
    x, states = jax.lax.scan(step, x, stacked, len(periods))
    return [states[i % period][i // period] if c.read_layers else x for i in range(len(each))]
