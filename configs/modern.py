"""ModernBERT on a small budget, from text or records. It has a `:large` and a `:small`."""

from ml_collections import ConfigDict

from bert_jax import UserError, default_config
from bert_jax.config import as_default


def get_config(size: str = "base") -> ConfigDict:
    config = default_config("pretrain")
    config.name = "modern" if size == "base" else f"modern_{size}"
    config.model.family = "modernbert"
    config.model.layers, config.model.mlp_width = 22, 1152
    config.model.dropout = 0.0
    config.checkpoint.export = True

    config.data.raw_text = True  # Unless data.dir names records.
    config.data.vocab_size = as_default(32_768)  # mode=eval takes that of the run.
    config.data.dev_share = as_default(0.01)
    config.data.pairs = "none"
    config.data.redraw_masks = True
    config.data.mask_rate, config.data.final_mask_rate = 0.3, 0.15
    config.data.mask_shares = (1.0, 0.0, 0.0)
    config.train.unigram_bias = True

    # The rows and the masks change only in the decay, so that any step before it can be a branch's.
    config.data.row_lengths = (128, 1024, 8192)
    config.data.usual_flags = "--max-length 128,1024,8192 --length-shares 8,3,1 --dupe-factor 1"
    config.train.phases = (0.8, 0.15, 0.05)
    config.train.batch_size = 2048
    config.train.phase_batches = (1, 1 / 4, 1 / 32)  # The tokens of a step double.
    config.train.steps = as_default(32_000)

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 1e-3
    config.optimizer.beta2 = 0.98
    config.optimizer.epsilon = as_default(1e-6)
    config.optimizer.weight_decay = 0.1
    config.optimizer.schedule = "wsd"
    config.optimizer.decay_share = 0.2
    config.optimizer.warmup_steps, config.optimizer.warmup = as_default(1000), as_default(0.0)

    config.mesh.fsdp = -1
    config.eval.every = 1000
    config.checkpoint.every = 500
    config.checkpoint.keep_every = 4000
    if size == "large":
        config.model.size, config.model.layers, config.model.mlp_width = "large", 28, 2624
        config.optimizer.learning_rate = 6e-4
        config.train.remat = True
    elif size == "small":
        _small(config)
    elif size != "base":
        raise UserError(f"modern has no size {size!r}. Use modern, modern:large or modern:small.")
    return config


def _small(config: ConfigDict) -> None:
    """Tuned for minutes on a laptop. benchmarks/README.md says what each setting is worth."""
    config.model.size, config.model.layers, config.model.mlp_width = "tiny", None, 128
    config.model.max_positions = 512
    config.data.embedded = True  # Unless data is named.
    config.data.vocab_size = as_default(4096)
    config.data.dev_share = as_default(0.03)
    config.data.row_lengths = (128,)
    config.data.usual_flags = "--max-length 128 --dupe-factor 1"
    config.data.final_mask_rate = None
    config.train.init_std, config.train.near_start = 0.06, True

    config.train.steps = as_default(1500)
    config.train.batch_size = 32
    config.train.phases, config.train.phase_batches = (0.9, 0.1), ()  # If records have two lengths.
    config.optimizer.learning_rate = 1e-2
    config.optimizer.momentum, config.optimizer.beta1 = as_default(0.8), 0.8
    config.optimizer.beta2 = 0.95
    config.optimizer.weight_decay = 0.01
    config.optimizer.decay_share = 0.3
    config.optimizer.warmup_steps = as_default(60)

    config.mesh.fsdp = 1
    config.eval.every = config.checkpoint.keep_every = 0
