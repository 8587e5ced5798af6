"""RoBERTa-Base (Liu et al. 2019), by the recipe in fairseq. `:small` runs on a laptop."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe
from bert_jax.recipes import at_size


def get_config(size: str = "published") -> ConfigDict:
    config = paper_recipe()
    config.name = "roberta"
    config.model.family = "roberta"
    config.data.usual_vocab = "FacebookAI/roberta-base"
    config.data.usual_flags = "--max-length 512 --dupe-factor 1"
    config.data.pairs = "none"
    config.data.redraw_masks = True

    config.train.steps = 125_000
    config.train.batch_size = 2048
    config.train.phases = (0.0, 1.0)  # Long rows only.
    config.optimizer.learning_rate = 5e-4
    config.optimizer.warmup = 10_000 / 125_000
    config.optimizer.beta2 = 0.98
    config.optimizer.bias_correction = True
    config.optimizer.clip_norm = 0.0
    return at_size(config, size)
