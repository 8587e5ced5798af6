"""BERT-Base by the paper's recipe, on one or more GPUs."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe


def get_config() -> ConfigDict:
    config = paper_recipe()
    config.name = "base_gpu"
    config.model.size = "base"
    config.train.remat = True
    return config
