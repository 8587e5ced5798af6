"""Zero-shot transfer: scores a model from `squad:v1.1` on each language of XQuAD."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("xquad")
    config.mode = "eval"  # To train on SQuAD first, set mode=train and data.train.
    config.train.batch_size = 32
    config.train.epochs = 3
    return config
