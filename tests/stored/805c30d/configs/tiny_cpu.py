"""The embedded default: BERT-Tiny on Python's own documentation, in minutes on a laptop."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("pretrain")
    config.name = "tiny_cpu"
    config.data.embedded = True  # Unless data.dir or data.train names other records.

    config.model.size = "tiny"
    # With learned positions alone, a run this short would learn word frequencies and no more.
    config.model.positions = "alibi"
    config.model.dropout = 0.0
    config.train.unigram_bias = True

    config.train.steps = 1200
    config.train.batch_size = 32
    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup = 0.05

    config.eval.at_start = True
    config.checkpoint.every = 400
    return config
