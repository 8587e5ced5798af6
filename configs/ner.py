"""A tag for each word, from CoNLL files or spans. For entities, start from a cased model."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("ner")
    config.train.batch_size = 16
    return config
