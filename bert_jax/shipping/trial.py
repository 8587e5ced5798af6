"""Runs an ONNX file in the place of our own model, on sample texts and on a run's data."""

import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax import paths
from bert_jax.data.packing import Arrays, Example, lay_out, truncated
from bert_jax.inference import weights
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.layers import gather
from bert_jax.runner import earlier_settings, resolve
from bert_jax.runner.start import starting_params
from bert_jax.runtime import devices, process
from bert_jax.shipping.onnx_files import Portable, Session
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.registry import TASK_KINDS
from bert_jax.training.evaluation import for_scoring, make_evaluator
from bert_jax.training.task import Task

_TEXT = (
    "The new card that I ordered on 3 May has not arrived in Lisbon yet, and nobody at the branch "
    "could tell me why. When will it come, or should I ask Maria for another one?"
)
_TIMED_SECONDS, _TIMED_BATCH = 0.5, 32


def samples(source: Source, lengths: Sequence[int]) -> list[Example]:
    """Texts of so many words. Every second one is a pair."""
    tokenizer, found = source.tokenizer, []
    for number, count in enumerate(lengths):
        (ids,) = tokenizer.piece_ids([" ".join(np.resize(_TEXT.split(), count))])
        second = ids[: len(ids) // 2 + 1] if number % 2 else None
        found.append(truncated(tokenizer, ids, second, source.limit)[0])
    return found


def padded(source: Source, examples: Sequence[Example]) -> tuple[Arrays, Arrays]:
    """One example in each row: as our batch, and as the inputs of an ONNX file."""
    length = max(len(example.ids) for example in examples)
    batch = lay_out(examples, [[i] for i in range(len(examples))], length, 1)
    return batch, _inputs(source, batch["token_ids"], batch["type_ids"], batch["segment_ids"] > 0)


def _inputs(source: Source, ids: np.ndarray, types: np.ndarray, mask: np.ndarray) -> Arrays:
    inputs = {
        "input_ids": np.where(mask, ids, source.tokenizer.pad_id),
        "token_type_ids": types * mask,
        "attention_mask": mask,
    }
    return {name: values.astype(np.int64) for name, values in inputs.items()}


def outputs(source: Source, model: Portable, session: Session) -> tuple[np.ndarray, np.ndarray]:
    """Ours and the file's, as [tokens or texts, outputs]. The file runs batches of two shapes."""
    examples = samples(source, (1, 4, 9, 20, 150))
    batch, inputs = padded(source, examples)
    ours, theirs = np.asarray(weights.apply(model.model, model.params, batch)), session(inputs)
    alone = session(padded(source, examples[2:3])[1])[0]
    mask = batch["segment_ids"][:, : ours.shape[1]] > 0
    return np.vstack([ours[mask], ours[2][mask[2]]]), np.vstack([theirs[mask], alone])


def speed(source: Source, session: Session) -> tuple[float, float]:
    """For texts of 20 words: the milliseconds of one alone, and the texts a second in batches."""

    def seconds(count: int) -> float:
        inputs, times = padded(source, samples(source, [20]) * count)[1], list[float]()
        while len(times) < 3 or sum(times) < _TIMED_SECONDS:
            began = time.perf_counter()
            session(inputs)
            times.append(time.perf_counter() - began)
        return float(np.median(times))

    return 1000 * seconds(1), _TIMED_BATCH / seconds(_TIMED_BATCH)


@dataclasses.dataclass(frozen=True)
class Scores:
    # Such as "dev f1".
    name: str
    examples: int
    # For each file.
    values: list[float]
    is_held_out: bool


def scores(source: Source, model: Portable, sessions: Sequence[Session]) -> Scores | None:
    """The main score of the run that trained the model, on its data. None if it is no such run."""
    stored, task_name = source.data.config, source.data.task
    if not (stored and TASK_KINDS[task_name].fine_tunes):
        return None
    draft, title = earlier_settings.with_data_of(source), "dev"
    draft.change("data.test", "")
    if stored.get("data.folds"):  # It has seen every row.
        (file, *_), title = finetuning.split_files(draft.locked(), "train"), "training"
        draft.change("data.dev", stored["data.train"] or str(file.path))
    mesh = devices.make_mesh()
    with tempfile.TemporaryDirectory() as scratch, process.quiet_logger("bert_jax"):
        job, _ = resolve.open_job(draft, paths.absolute(scratch), mesh)
        task, name = job.task, job.task.about.main_score
        params, _ = starting_params(job.config, job.source, task, mesh)
        found = []
        for session in sessions:
            run = functools.partial(_on_packed_rows, source, session)
            step = functools.partial(_step, task, type(model.model), run)
            found.append(next(iter(make_evaluator(task, mesh, step)(params).values()), {}))
    if name not in found[0]:
        return None
    size = next(iter(task.evaluations.values())).size
    return Scores(f"{title} {name}", size, [each[name] for each in found], title == "dev")


def _step(task: Task, kind: type, run: Callable[..., Any], params: Params, batch: Batch) -> Any:
    """As `make_eval_step` gives, with the file in the place of each module of that kind."""

    def replace(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, kind) and context.method_name == "__call__":
            return run(*args, **kwargs)
        return call(*args, **kwargs)

    with nn.intercept_methods(replace):
        metrics, outputs = task.apply(params, batch, None)
    return for_scoring(task, params, batch, metrics, outputs)


def _on_packed_rows(
    source: Source, session: Session, batch: Batch, seeds: None = None, places: Any = None
) -> jax.Array:
    """Takes the examples out of their rows, runs them, and puts their outputs back."""
    ids, types, segments = (np.asarray(batch[k]) for k in ("token_ids", "type_ids", "segment_ids"))
    starts = np.asarray(batch["cls_places"])
    lengths = (segments[:, None] == np.arange(1, starts.shape[1] + 1)[:, None]).sum(-1)
    rows, slots = np.nonzero(lengths)
    steps = np.arange(lengths.max())
    mask = steps < lengths[rows, slots][:, None]
    at = np.broadcast_to(rows[:, None], mask.shape), (starts[rows, slots][:, None] + steps) * mask
    found = session(_inputs(source, ids[at], types[at], mask))
    if found.shape[1] == 1:
        packed = np.zeros((*starts.shape, found.shape[-1]), np.float32)
        packed[rows, slots] = found[:, 0]
    else:
        packed = np.zeros((*ids.shape, found.shape[-1]), np.float32)
        packed[at[0][mask], at[1][mask]] = found[mask]
    return gather(jnp.asarray(packed), places)
