import sys

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

import bert_jax
from bert_jax import core

TOPICS = ["cat", "dog"]
TEXTS = [f"{a} {b}" for a in ("a cat", "a dog", "a log") for b in ("sat", "by a cat", "by a dog")]


class Topics(nn.Module):
    config: core.EncoderConfig  # The loop reads this, and init fills the part named "encoder".

    @nn.compact
    def __call__(self, batch, seeds=None):
        states = core.Encoder(self.config, name="encoder")(batch, seeds)
        slots = jnp.arange(1, batch["cls_places"].shape[1] + 1)
        inside = batch["segment_ids"][:, None, :] == slots[:, None]  # [rows, slots, length]
        means = inside @ states / jnp.maximum(inside.sum(-1, keepdims=True), 1)
        return nn.Dense(len(TOPICS), name="topics")(means)


def loss(logits, batch):
    """Gives the loss as (total, count), and an output for each slot."""
    each = optax.sigmoid_binary_cross_entropy(logits, batch["labels"]).mean(-1)
    return core.weighted(each, batch["example_weights"]), logits > 0


def build(config, source, workdir):
    examples = [core.join(source.tokenizer, ids) for ids in source.tokenizer.piece_ids(TEXTS)]
    labels = np.array([[topic in text for topic in TOPICS] for text in TEXTS], np.float32)
    split = core.Split(examples, labels, lambda said: {"accuracy": 100 * (said == labels).mean()})
    splits = {"train": split, "dev": split}
    return core.make_task(config, Topics(source.config), loss, splits, best_by="accuracy")


config = bert_jax.default_config("classify")
config.init = sys.argv[1]
config.data.max_length, config.train.batch_size = 16, 9
config.train.steps, config.eval.every, config.optimizer.learning_rate = 300, 100, 3e-3
results = bert_jax.run(config, sys.argv[2], build=build)
