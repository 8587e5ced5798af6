"""Sends the log to MLflow."""

import mlflow

import bert_jax


def get_config():
    return bert_jax.get_config("modern:small")


def on_log(step, values):
    mlflow.log_metrics(values, step=step)  # The first call starts a run.
