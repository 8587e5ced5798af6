"""Config keys, and loading, overriding and checking configs. Nothing here imports JAX."""

from bert_jax.config.draft import Draft, as_default, checked
from bert_jax.config.loading import default_config, flatten, get_config, override, with_flags
from bert_jax.config.paper import paper_recipe

__all__ = [
    "Draft", "as_default", "checked", "default_config", "flatten", "get_config", "override",
    "paper_recipe", "with_flags",
]  # fmt: skip
