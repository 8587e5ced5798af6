"""BERT-Base by the paper's recipe, on TPUs."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe


def get_config() -> ConfigDict:
    config = paper_recipe()
    config.name = "base_tpu"
    config.model.size = "base"
    return config
