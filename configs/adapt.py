"""Further pre-training on your own text: `--config.init=MODEL --config.data.train=TEXT`."""

from ml_collections import ConfigDict

from bert_jax import default_config


def get_config() -> ConfigDict:
    config = default_config("pretrain")
    config.name = "adapt"
    config.data.raw_text = True
    config.data.redraw_masks = True  # The records hold one pass, and each epoch masks it anew.
    config.eval.at_start = True
    return config
