"""Pre-training with a further loss, which keeps the softmax's normaliser near 1."""

import jax

import bert_jax
from bert_jax import core


def get_config():
    config = bert_jax.get_config("tiny_cpu")
    config.name = "z_loss"
    config.custom.z_weight = 1e-3
    return config


def build(config, source, workdir):
    def objective(inputs):
        model = core.MaskedLM(source.config)

        def metrics(params, batch, seeds):
            logits = model.apply({"params": params}, batch, seeds)  # [vocabulary, predictions]
            squares = jax.nn.logsumexp(logits, axis=0) ** 2
            z_loss = core.weighted(squares, batch["mlm_weights"].ravel())
            return core.mlm_metrics(inputs, logits, batch) | {"z_loss": z_loss}

        return core.Objective(model, metrics, {"mlm_loss": 1, "z_loss": config.custom.z_weight})

    return core.pretraining_task(config, source, workdir, objective)
