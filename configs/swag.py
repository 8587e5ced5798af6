"""SWAG with the paper's settings, or any other choice between four endings."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("swag")
    config.train.batch_size = 16
    config.train.epochs = 3
    return config
