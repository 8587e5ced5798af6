"""Applies `config.rules` to the keys that are still unset."""

import contextlib

from bert_jax.config import Draft, rules
from bert_jax.errors import UserError
from bert_jax.runner import earlier_settings
from bert_jax.runtime import process
from bert_jax.storage.source import Source
from bert_jax.tasks.registry import TASK_KINDS
from bert_jax.training.task import Task


def budget_of(draft: Draft, source: Source) -> rules.Budget | None:
    """None for a benchmark, and for pre-training on records."""
    return TASK_KINDS[draft.task].budget(draft, source)


def follow_model(draft: Draft, source: Source) -> None:
    encoder = source.config
    if draft["mode"] == "train":
        if rate := chosen_rate(draft, source):
            size = f"{encoder.layers} layers of width {encoder.width}"
            reason = "for a head alone" if draft["train.freeze_encoder"] else f"for {size}"
            draft.choose("optimizer.learning_rate", rate, reason)
        if draft["init"] and draft.is_unset("model.dropout"):
            draft.choose("model.dropout", encoder.dropout, "that of init")
            if encoder.attention_dropout != encoder.dropout:
                draft.choose("model.attention_dropout", encoder.attention_dropout, "that of init")
    elif TASK_KINDS[draft.task].fine_tunes:
        earlier_settings.from_source(draft, source)
        if not budget_of(draft, source):  # Any model may have been trained on a benchmark's rows.
            draft.choose("data.dev_share", 0)
    _check_lengths(draft, source)


def _check_lengths(draft: Draft, source: Source) -> None:
    length, positions = draft.given.get("data.max_length", 0), source.config.max_positions
    if TASK_KINDS[draft.task].fine_tunes and length > positions:
        raise UserError(
            f"data.max_length is {length}, and {source.name} has only {positions} positions. "
            "Lower it, or see docs/how-to/long-documents.md."
        )
    if "data.max_windows" in draft.given and draft["data.long_texts"] != "windows":
        raise UserError("data.max_windows goes with data.long_texts=windows. Set that too.")


def chosen_rate(draft: Draft, source: Source) -> float | None:
    """None where the default stands: for records, a config's own rule, and the paper's models."""
    if draft["train.freeze_encoder"]:
        return rules.FROZEN_RATE
    if draft.has_rule("optimizer.learning_rate") and source.is_random:
        return None
    if budget := budget_of(draft, source):
        return rules.learning_rate(source.config, budget.rate_factor)
    if not TASK_KINDS[draft.task].fine_tunes or rules.has_papers_size(source.config):
        return None
    return rules.learning_rate(source.config)


def head_factor(draft: Draft, source: Source) -> float:
    """What goes with `chosen_rate`. A rate that the user gives is that of the whole model."""
    budget = budget_of(draft, source)
    return budget.head_factor if budget and not draft["train.freeze_encoder"] else 1


def follow_texts(draft: Draft, source: Source) -> None:
    """A task may look at its data for this. If that cannot be read, building the task says so."""
    with process.quiet_logger("bert_jax"), contextlib.suppress(UserError):
        TASK_KINDS[draft.task].choose(draft, source)
    if TASK_KINDS[draft.task].fine_tunes and draft["data.max_length"]:
        # A question alone may be longer than the rows of a short pre-training.
        limit = source.config.max_positions if "data.stride" in draft.keys else source.limit
        if draft["data.max_length"] > limit:
            draft.choose("data.max_length", limit, "the model's limit")
    if "data.context" in draft.keys:
        draft.choose("data.context", min(draft["data.context"], draft["data.max_length"] // 4))


def follow_head(draft: Draft, source: Source, task: Task) -> None:
    is_new = source.head.labels != task.head.labels or not task.head.labels
    is_drawn = is_new and not task.fitted
    if not (is_drawn and draft["mode"] == "train" and budget_of(draft, source)):
        return
    factor = head_factor(draft, source)
    if factor != 1 and "optimizer.learning_rate" not in draft.given:
        draft.choose("optimizer.head_factor", factor, "a new head has far to go")
    dev = task.evaluations.get("dev")
    if dev and 0 < dev.size < rules.FEWEST_TO_CHOOSE_BY:
        reason = f"{dev.size} dev examples cannot tell checkpoints apart, so the last is kept"
        draft.choose("checkpoint.keep_best", False, reason)


def follow_size_of_data(draft: Draft, source: Source, task: Task) -> bool:
    """Whether that changes the steps of the task."""
    budget = budget_of(draft, source)
    is_open = draft.is_unset("train.epochs") and draft.is_unset("train.steps")
    if not (budget and is_open and task.epoch_steps and draft["mode"] == "train"):
        return False
    epochs = budget.epochs_for(task.epoch_steps, len(task.head.labels))
    reason = f"for {task.epoch_steps:,} steps in an epoch"
    if not draft["train.steps"]:
        is_other = epochs != draft["train.epochs"]
        draft.choose("train.epochs", epochs, reason)
        return is_other
    # `longer` has as many steps as any text needs, which would read a small one too often.
    if draft["model.lengthen"] and (steps := epochs * task.epoch_steps) < task.steps:
        draft.choose("train.steps", steps, reason)
        return True
    return False
