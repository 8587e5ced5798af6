"""Further pre-training on longer rows: `init`, `data.train` and `data.max_length`."""

from ml_collections import ConfigDict

from bert_jax import default_config
from bert_jax.config import as_default


def get_config() -> ConfigDict:
    config = default_config("pretrain")
    config.name = "longer"
    config.model.lengthen = True
    config.data.raw_text = True
    config.data.redraw_masks = True
    config.data.pairs = "none"
    config.data.max_length = as_default(4096)  # mode=eval takes that of the run.
    # As in Longformer's recipe for a short conversion.
    config.train.batch_size = 64
    config.train.steps = as_default(3000)  # A small text gets fewer.
    config.optimizer.warmup = 1 / 6
    config.eval.at_start = True
    return config
