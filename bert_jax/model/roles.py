"""What each parameter is for. Whatever treats parameters differently asks here."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from flax import traverse_util

from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import FINAL_NORMS, Params

# The part of the parameters that holds distillation's teacher. It is stored, and never trained.
TEACHER = "frozen_teacher"


@dataclasses.dataclass(frozen=True)
class Role:
    # A dense layer's kernel or an embedding table, as opposed to a bias or LayerNorm's scale.
    is_matrix: bool
    # An embedding table.
    is_table: bool
    # A dense layer's kernel in the encoder, which is multiplied in the encoder's dtype.
    is_encoder_kernel: bool
    # Whether it belongs to one of the encoder's layers.
    in_layer: bool
    # 0 for a head, 1 for the top layer, and one more than the bottom layer for the embeddings.
    depth: int
    # Whether it lies above the encoder and its pooler.
    in_head: bool


def roles(params: Params, config: EncoderConfig) -> Any:
    """A tree like `params`, of `Role`s."""
    stacks = [list(dict.fromkeys(names)) for names in config.stacks.values()]
    depths = {name: len(names) - i for names in stacks for i, name in enumerate(names)}

    def role(path: Any, weight: Any) -> Role:
        part, leaf = path[0].key, path[-1].key
        module = path[1].key if part == "encoder" else None
        is_head = module is None or module in FINAL_NORMS
        return Role(
            is_matrix=leaf not in ("bias", "scale") and getattr(weight, "ndim", 2) > 1,
            is_table=leaf == "embedding",
            is_encoder_kernel=part == "encoder" and leaf == "kernel",
            in_layer=module in depths,
            depth=0 if is_head else depths.get(module or "", len(stacks[0]) + 1),
            in_head=part not in ("encoder", "pooler"),
        )

    return jax.tree.map_with_path(role, params)


def trainable(
    params: Params, config: EncoderConfig, is_wanted: Callable[[str], bool] | None = None
) -> Params:
    """The weights that have gradients and optimizer state. `is_wanted` is given each one's path."""
    frozen_parts = (TEACHER, "encoder") if config.frozen else (TEACHER,)
    trained_depth = math.inf
    if config.frozen_layers is not None:
        trained_depth = (1 if config.shared_layers else config.layers) - config.frozen_layers
    by_path = traverse_util.flatten_dict(roles(params, config))
    trained = {
        path: leaf
        for path, leaf in traverse_util.flatten_dict(params).items()
        if path[0] not in frozen_parts
        and by_path[path].depth <= max(trained_depth, 0)
        and (not is_wanted or is_wanted("/".join(path)))
    }
    return traverse_util.unflatten_dict(trained)


def merged(params: Params, trained: Params) -> Params:
    """All the weights, with `trained` in place of those that it has."""
    flat = traverse_util.flatten_dict(params) | traverse_util.flatten_dict(trained)
    return traverse_util.unflatten_dict(flat)
