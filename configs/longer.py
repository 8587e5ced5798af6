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
    # Longformer's recipe for a short conversion.
    config.train.batch_size = 64
    config.train.steps, config.train.epochs = as_default(3000), as_default(0.0)
    config.optimizer.learning_rate = 3e-5
    config.optimizer.warmup = 500 / 3000
    config.eval.at_start = True
    return config
