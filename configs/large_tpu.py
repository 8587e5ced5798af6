"""BERT-Large by the paper's recipe, on TPUs."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe


def get_config() -> ConfigDict:
    config = paper_recipe()
    config.name = "large_tpu"
    config.model.size = "large"
    config.train.remat = True
    config.mesh.fsdp = -1  # Weights and optimizer state are split over all the chips.
    return config
