"""DistilBERT (Sanh et al. 2019), from any `objective.teacher`. `:small` runs on a laptop."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe
from bert_jax.recipes import at_size


def get_config(size: str = "published") -> ConfigDict:
    config = paper_recipe()
    config.name = "distilbert"
    config.objective.name = "distil"
    config.objective.teacher = "google-bert/bert-base-uncased"
    config.data.usual_flags = "--max-length 512 --dupe-factor 1"
    config.data.pairs = "none"
    config.data.mask_smoothing = 0.7

    config.train.steps = 12_000  # About three passes over Wikipedia and the books.
    config.train.batch_size = 2048
    config.train.phases = (0.0, 1.0)  # Long rows only.
    config.optimizer.learning_rate = 5e-4
    config.optimizer.warmup = 0.05
    config.optimizer.weight_decay = 0.0
    config.optimizer.clip_norm = 5.0
    config.optimizer.bias_correction = True
    config.eval.every = config.checkpoint.every = 1000
    if at_size(config, size).data.embedded:
        config.objective.teacher = "google/bert_uncased_L-2_H-128_A-2"
        config.train.steps = 300
        config.train.batch_size = 8
        config.optimizer.learning_rate = 5e-4
    return config
