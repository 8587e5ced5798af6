"""Your own table or spreadsheet: `--config.data.train=FILE --config.init=MODEL`."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    return default_config("classify")
