"""Config keys, and loading, overriding and checking configs. Nothing here imports JAX."""

from bert_jax.config.key import as_default
from bert_jax.config.loading import (
    checked,
    default_config,
    flatten,
    get_config,
    override,
    with_flags,
)
from bert_jax.config.paper import paper_recipe

__all__ = [
    "as_default", "checked", "default_config", "flatten", "get_config", "override", "paper_recipe",
    "with_flags",
]  # fmt: skip
