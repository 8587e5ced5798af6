"""Scores the masked language model `init` on minimal pairs. `data.dev` names BLiMP's files."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    return default_config("blimp")
