"""BERT-Large on TPUs: by the paper's recipe, or with `:lamb` by NVIDIA's for large batches."""

from ml_collections import ConfigDict

from bert_jax import UserError
from bert_jax.config import paper_recipe


def get_config(recipe: str = "paper") -> ConfigDict:
    config = paper_recipe()
    config.name = "large_tpu"
    config.model.size = "large"
    config.mesh.fsdp = -1  # Weights and optimizer state are split over all the chips.
    if recipe == "lamb":
        _large_batches(config)
    elif recipe != "paper":
        raise UserError(f"large_tpu has no recipe {recipe!r}. Use large_tpu or large_tpu:lamb.")
    return config


def _large_batches(config: ConfigDict) -> None:
    """7,038 steps of 65,536 rows at 6e-3, then 1,563 steps of 32,768 long rows at 4e-3."""
    config.name = "large_tpu_lamb"
    config.train.steps = 7038 + 1563
    config.train.phases = (7038 / 8601, 1563 / 8601)
    config.train.batch_size = 65_536
    config.train.phase_batches = (1, 0.5)

    config.optimizer.name = "lamb"
    config.optimizer.bias_correction = True
    config.optimizer.learning_rate = 6e-3
    config.optimizer.phase_rates = (1, 4 / 6)
    config.optimizer.phase_warmups = (0.2843, 0.128)
    config.optimizer.decay_power = 0.5

    config.log.every = 10
    config.eval.every = 500
    config.checkpoint.every = 100
    config.checkpoint.keep_every = 1000
