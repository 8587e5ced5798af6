"""ALBERT-Base, version 2 (Lan et al. 2020). `:small` runs on a laptop."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe
from bert_jax.recipes import at_size


def get_config(size: str = "published") -> ConfigDict:
    config = paper_recipe()
    config.name = "albert"
    config.model.family = "albert"
    config.model.embedding_width = 128 if size == "published" else 64
    config.model.gelu = "tanh"
    config.model.dropout = 0.0
    config.data.usual_vocab = "albert/albert-base-v2"
    config.data.usual_flags = "--max-length 512"
    config.data.pairs = "sop"
    config.data.mask_spans = (1, 1 / 2, 1 / 3)  # Up to three words, with the weight 1/n.

    config.train.steps = 125_000
    config.train.batch_size = 4096
    config.train.phases = (0.0, 1.0)  # Long rows only.
    config.optimizer.name = "lamb"
    config.optimizer.learning_rate = 1.76e-3
    config.optimizer.warmup = 3125 / 125_000
    return at_size(config, size)
