"""SQuAD with the paper's settings: `squad.py:v1.1` or `squad.py:v2.0`."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config(version: str = "") -> ConfigDict:
    config = default_config("squad")
    if version:  # Otherwise it is v1.1, or in evaluation that of the model's training.
        config.data.name = version
    config.name = f"squad_{version or 'v1.1'}"
    config.train.batch_size, config.train.epochs = (48, 2) if version == "v2.0" else (32, 3)
    return config
