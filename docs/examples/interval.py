"""A head that predicts a number with a 90% interval, from CSV files of `text` and `value`."""

import csv

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

import bert_jax
from bert_jax import core


class Interval(nn.Module):
    """Gives each example a mean, and the logarithm of a standard deviation."""

    config: core.EncoderConfig

    @nn.compact
    def __call__(self, batch, seeds=None):
        states = core.Encoder(self.config, name="encoder")(batch, seeds)
        layer = nn.Dense(2, kernel_init=nn.initializers.zeros, name="interval")
        return layer(core.mean_pool(states, batch))


def decode(head, outputs):
    means = head.settings["mean"] + head.settings["std"] * outputs[:, 0]
    margins = 1.645 * head.settings["std"] * np.exp(outputs[:, 1])
    return np.stack([means, means - margins, means + margins], axis=1).tolist()


def columns(request):
    return core.OutputColumns({"estimate": float, "low": float, "high": float}, lambda row: row)


core.register_head(
    core.HeadKind("interval", lambda config, head: Interval(config), decode, columns=columns)
)


def get_config():
    config = bert_jax.default_config("classify")
    config.name = "interval"
    config.optimizer.head_factor = 10.0
    return config


def loss(outputs, batch):
    """The negative log-likelihood of a normal distribution, less its constant."""
    mean, log_std = outputs[..., 0], outputs[..., 1]
    each = log_std + 0.5 * ((batch["labels"] - mean) / jnp.exp(log_std)) ** 2
    return core.weighted(each, batch["example_weights"]), outputs


def read(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        rows = list(csv.DictReader(stream))
    return [row["text"] for row in rows], np.array([row["value"] for row in rows], np.float32)


def build(config, source, workdir):
    tables, head = {"dev": read(config.data.dev)}, source.head
    if config.mode == "train":
        tables["train"] = _, values = read(config.data.train)
        settings = {"mean": float(values.mean()), "std": float(values.std())}
        head = core.Head("interval", settings=settings)

    def split(texts, values):
        def score(outputs):
            estimate, low, high = np.transpose(decode(head, outputs))
            return {
                "pearson": 100 * np.corrcoef(estimate, values)[0, 1],
                "coverage": 100 * np.mean((low <= values) & (values <= high)),
            }

        room, tokenizer = config.data.max_length - 2, source.tokenizer
        examples = [core.join(tokenizer, ids[:room]) for ids in tokenizer.piece_ids(texts)]
        return core.Split(examples, (values - head.settings["mean"]) / head.settings["std"], score)

    splits = {name: split(*table) for name, table in tables.items()}
    return core.make_task(config, Interval(source.config), loss, splits, "loss", head=head)
