"""SQuAD with the paper's settings: `squad.py:v1.1` or `squad.py:v2.0`."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config(version: str = "v1.1") -> ConfigDict:
    config = default_config("squad")
    config.name = f"squad_{version}"
    config.data.name = version
    config.train.batch_size, config.train.epochs = (48, 2) if version == "v2.0" else (32, 3)
    config.optimizer.learning_rate = 5e-5
    return config
