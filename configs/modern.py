"""ModernBERT from text or records, at any `model.width`. `:small` and `:large` name two of them."""

from ml_collections import ConfigDict

from bert_jax import UserError, default_config
from bert_jax.config import as_default, dial

_SIZES = {"small": "tiny", "base": "base", "large": "large"}


def get_config(size: str = "base") -> ConfigDict:
    if size not in _SIZES:
        raise UserError(f"modern has no size {size!r}. Use modern, modern:large or modern:small.")
    config = default_config("pretrain")
    config.name = "modern" if size == "base" else f"modern_{size}"
    config.model.family, config.model.size = "modernbert", _SIZES[size]
    config.model.dropout = 0.0
    config.checkpoint.export = True

    config.data.raw_text = True  # Unless data.dir names records.
    config.data.pairs = "none"
    config.data.redraw_masks = True
    config.data.mask_rate, config.data.mask_shares = 0.3, (1.0, 0.0, 0.0)
    config.train.unigram_bias, config.train.near_start = True, as_default(True)
    config.optimizer.name, config.optimizer.schedule = "muon", "wsd"
    config.optimizer.epsilon, config.optimizer.warmup = as_default(1e-6), as_default(0.0)

    # These follow the width, unless they are set.
    config.model.layers = as_default(dial.layers)
    config.model.heads = as_default(dial.heads)
    config.model.mlp_width = as_default(dial.mlp_width)
    config.data.vocab_size = as_default(dial.vocab_size)
    config.train.batch_size = as_default(dial.batch_size)
    config.train.steps = as_default(dial.steps)
    config.train.init_std = as_default(dial.init_std)
    config.optimizer.learning_rate = as_default(dial.learning_rate)
    config.optimizer.weight_decay = as_default(dial.weight_decay)
    config.optimizer.momentum = as_default(dial.momentum)
    config.optimizer.beta1 = as_default(dial.beta1)
    config.optimizer.beta2 = as_default(dial.beta2)
    config.optimizer.warmup_steps = as_default(dial.warmup_steps)
    config.optimizer.decay_share = as_default(dial.decay_share)

    config.checkpoint.every = 500
    if size == "small":
        _on_a_laptop(config)
    else:
        _with_long_rows(config)
    if size == "large":
        config.train.remat = True
    return config


def _on_a_laptop(config: ConfigDict) -> None:
    config.model.max_positions = 512
    config.data.embedded = True  # Unless data is named.
    config.data.dev_share = as_default(0.03)
    config.data.row_lengths = (128,)
    config.data.usual_flags = "--max-length 128 --dupe-factor 1"


def _with_long_rows(config: ConfigDict) -> None:
    """The rows change only in the decay, so that any step before it can be a branch's."""
    config.data.dev_share = as_default(0.01)
    config.data.row_lengths = (128, 1024, 8192)
    config.data.usual_flags = "--max-length 128,1024,8192 --length-shares 8,3,1 --dupe-factor 1"
    config.train.phases = (0.8, 0.15, 0.05)
    config.train.phase_batches = (1, 1 / 4, 1 / 32)  # Base then has a long row for 64 devices.
    config.mesh.fsdp = -1
    config.eval.every = 1000
    config.checkpoint.keep_every = 4000
