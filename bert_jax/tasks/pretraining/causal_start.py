"""A first phase that predicts each next token, before the masked ones (arXiv 2507.00994).

It trains the same weights and the same head, with attention from left to right.
"""

import dataclasses
from collections.abc import Iterator

import jax
import numpy as np
from ml_collections import ConfigDict

from bert_jax.data.masking import unmask
from bert_jax.errors import UserError
from bert_jax.heads.masked_lm import MaskedLM
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.objectives.objective import token_metrics
from bert_jax.training.task import Arrays, Metrics, Task

# Only the batches of that phase have this entry.
_MARK = "is_causal"


def added(task: Task, config: ConfigDict) -> Task:
    """The task with its first `train.causal_steps` as a phase of their own."""
    if not (steps := config.train.causal_steps) or config.mode != "train":
        return task
    _check(task, config)
    try:
        one_way = MaskedLM(dataclasses.replace(task.encoder, direction="left_to_right"))
    except ValueError as error:
        raise UserError(f"This model cannot have train.causal_steps: {error}.") from None

    def apply(params: Params, batch: Batch, seeds: Seeds) -> tuple[Metrics, dict[str, jax.Array]]:
        if _MARK not in batch:
            return task.apply(params, batch, seeds)
        logits_VxN = one_way.apply({"params": params}, batch, seeds)
        assert isinstance(logits_VxN, jax.Array)
        metrics = token_metrics("mlm", logits_VxN, batch["mlm_labels"], batch["mlm_weights"])
        return {"mlm_loss": metrics["mlm_loss"]}, {}

    def batches(start: int) -> Iterator[Arrays]:
        for step, batch in enumerate(task.batches(start), start):
            yield next_tokens(batch) if step < steps else batch

    def largest_batches() -> list[Arrays]:
        assert task.largest_batches
        masked = task.largest_batches()
        return [next_tokens(masked[0]), *masked]

    ends = (steps, *(end for end in task.phase_ends if end))
    return dataclasses.replace(
        task, apply=apply, batches=batches, largest_batches=largest_batches, phase_ends=ends
    )


def next_tokens(batch: Arrays) -> Arrays:
    """Nothing is masked, and each place predicts the token after it in its own example."""
    ids_BxL = unmask(batch)["token_ids"]
    has_next_BxL = np.roll(batch["positions"] > 0, -1, axis=1)
    return batch | {
        "token_ids": ids_BxL,
        "mlm_places": np.indices(ids_BxL.shape, np.int32)[1],
        "mlm_labels": np.roll(ids_BxL, -1, axis=1),
        "mlm_weights": has_next_BxL.astype(np.float32),
        _MARK: np.ones(len(ids_BxL), bool),
    }


def _check(task: Task, config: ConfigDict) -> None:
    if set(task.losses) != {"mlm_loss"}:
        raise UserError("train.causal_steps needs objective.name=mlm and data.pairs=none.")
    if config.optimizer.phase_rates:
        raise UserError("train.causal_steps does not go with optimizer.phase_rates.")
    if config.train.causal_steps >= (first := len(task.phases()[0])):
        raise UserError(
            f"train.causal_steps is {config.train.causal_steps}. It must be under the {first:,} "
            "steps on the shortest rows, so that masked steps follow."
        )
