"""LoRA (Hu et al. 2021): the encoder stays as it is, and low-rank updates to it are trained."""

import dataclasses

import flax.linen as nn

import bert_jax
from bert_jax import core

RANK = 8


class LowRank(nn.Dense):
    @nn.compact
    def __call__(self, x):
        y = super().__call__(x)
        if self.name not in ("query", "value"):
            return y
        down = self.param("lora_down", nn.initializers.lecun_normal(), (x.shape[-1], RANK))
        up = self.param("lora_up", nn.initializers.zeros, (RANK, self.features))
        return y + (x @ down @ up).astype(y.dtype)


LORA = core.register_blocks(core.Blocks("lora", dense=LowRank))


def get_config():
    config = bert_jax.get_config("classify")
    config.name = "lora"
    config.optimizer.learning_rate = 3e-3  # The run's own choice is for the whole encoder.
    return config


def build(config, source, workdir):
    encoder = dataclasses.replace(source.config, blocks=LORA)
    task = core.build_task(config, dataclasses.replace(source, config=encoder), workdir)
    return dataclasses.replace(
        task, trainable=lambda path: "lora_" in path or not path.startswith("encoder/")
    )
