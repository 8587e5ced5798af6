"""Tells the user when fine-tuning has ended with most of its loss left, and what to try."""

import json
import logging
import statistics

from bert_jax.runner.job import Job
from bert_jax.storage.workdir import METRICS_FILE
from bert_jax.training.task import Results

# Of the loss of a model that ignores the text.
_SHARE_LEFT = 0.7

_log = logging.getLogger(__name__)


def warn_if_underfit(job: Job, results: Results) -> None:
    """A high dev loss alone may mean overfitting, so the training loss must be high too."""
    task, config, log = job.task, job.config, job.folder / METRICS_FILE
    if not (task.about.baseline_loss and log.exists()):
        return
    lines = [line for line in map(json.loads, log.read_text().splitlines()) if "loss" in line]
    recent = [line["loss"] for line in lines if line["step"] >= 0.8 * task.steps][-10:]
    loss = statistics.fmean(recent or [0])
    if min(loss, results.get("dev", {}).get("loss", loss)) < _SHARE_LEFT * task.about.baseline_loss:
        return
    epochs = task.steps / max(task.epoch_steps, 1)
    longer = f"train.steps={3 * task.steps}" if config.train.steps else "train.epochs={}"
    longer = longer.format(5 if epochs < 4 else round(2 * epochs))
    remedy = f"--config.{longer}"
    if "optimizer.learning_rate" in job.given:
        remedy = f"leaving optimizer.learning_rate unset, or {remedy}"
    _log.warning(
        f"The model has underfit: its training loss is still {loss:.3g}, where ignoring the text "
        f"gives {task.about.baseline_loss:.3g}. In a new workdir, try {remedy}"
    )
