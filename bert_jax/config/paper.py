"""The recipe of the paper, which the shipped pre-training configs start from."""

from ml_collections import ConfigDict

from bert_jax.config.loading import default_config


def paper_recipe() -> ConfigDict:
    """Pre-training as in the paper's appendix A.2, for the Base and Large configs to share."""
    config = default_config("pretrain")
    config.objective.name = "mlm"
    config.train.steps = 1_000_000
    config.train.batch_size = 256
    config.train.phases = (0.9, 0.1)  # Length 128, then 512.
    config.optimizer.learning_rate = 1e-4
    config.optimizer.warmup = 0.01  # 10,000 steps.
    config.optimizer.bias_correction = False  # The original's Adam has none.
    config.eval.every = 10_000
    config.checkpoint.every = 2_000
    config.checkpoint.keep_every = 100_000
    return config
