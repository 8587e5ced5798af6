"""GLUE: `glue.py:TASK`, with cola, sst2, mrpc, stsb, qqp, mnli, qnli, rte or wnli."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config(task: str = "") -> ConfigDict:
    config = default_config("glue")
    config.name = f"glue_{task}"
    config.data.name = task
    config.train.batch_size = 32
    config.train.epochs = 3
    return config
