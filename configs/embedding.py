"""An embedding model for search: `init`, and a table as `data.train` or a BEIR `data.dir`."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    return default_config("embedding")
