"""ELECTRA-Base (Clark et al. 2020). `:small` runs on a laptop, and is smaller than theirs."""

from ml_collections import ConfigDict

from bert_jax.config import paper_recipe
from bert_jax.recipes import at_size


def get_config(size: str = "published") -> ConfigDict:
    config = paper_recipe()
    config.name = "electra"
    config.model.family = "electra"
    config.objective.name = "electra"
    config.objective.generator_share = 1 / 3
    config.data.usual_flags = "--max-length 512 --dupe-factor 1"
    config.data.pairs = "none"
    config.data.redraw_masks = True
    config.data.mask_shares = (0.85, 0.15, 0.0)

    config.train.steps = 766_000
    config.train.phases = (0.0, 1.0)  # Long rows only.
    config.optimizer.learning_rate = 2e-4
    config.optimizer.warmup = 10_000 / 766_000
    if at_size(config, size).data.embedded:
        # At 50, so small a generator, which shares the embeddings, stays on the plateau.
        config.objective.detection_weight = 10.0
        # At the other small configs' rate, the detector's attention collapses onto one token.
        config.optimizer.learning_rate = 6e-4
    return config
