"""What the configs of the family and of the ablations share."""

from ml_collections import ConfigDict

from bert_jax.errors import UserError


def at_size(config: ConfigDict, size: str) -> ConfigDict:
    """The published recipe, or for "small" the same objective in minutes on a laptop."""
    if size not in ("published", "small"):
        raise UserError(f"{config.name} has no size {size!r}. Add :small to it, or nothing.")
    if size == "published":
        return config
    config.name += "_small"
    config.data.embedded = True  # Unless data.dir or data.train names other records.
    config.data.redraw_masks = True

    config.model.size = "tiny"
    config.model.layers = config.model.heads = None
    config.model.dropout = 0.0
    # Without these, a run this short would learn word frequencies and no more.
    config.train.unigram_bias = config.train.near_start = True

    config.train.steps = 1500
    config.train.batch_size = 32
    config.train.accumulation = None
    config.train.phases = (0.9, 0.1)
    config.mesh.fsdp = 1
    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 2e-3
    config.optimizer.warmup = 0.05
    config.optimizer.bias_correction = True
    config.optimizer.clip_norm = 1.0
    config.eval.every = config.checkpoint.keep_every = 0
    config.checkpoint.every = 500
    return config
