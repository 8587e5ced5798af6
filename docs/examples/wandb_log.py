"""Sends the log to Weights & Biases."""

import wandb

import bert_jax


def get_config():
    return bert_jax.get_config("modern:small")


def on_log(step, values):
    if wandb.run is None:  # Here, and not above, so that only the first host starts a run.
        wandb.init(project="bert_jax", resume="allow")
        # After a pre-emption some steps come again, which wandb's own counter would drop.
        wandb.define_metric("*", step_metric="step")
    wandb.log({"step": step, **values})
