"""Your own table or spreadsheet: `--config.data.train=FILE --config.init=MODEL`."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("classify")
    config.train.batch_size = 32
    config.train.epochs = 3
    config.optimizer.learning_rate = 3e-5
    return config
