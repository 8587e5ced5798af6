"""Zero-shot transfer: trains on English MNLI (`data.train`), and scores each language of XNLI."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("xnli")
    config.train.batch_size = 32
    config.train.epochs = 2
    return config
