"""Pre-training: the masked language model and next-sentence prediction (section 3.1)."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.corpus import embedded
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shards import row_shape
from bert_jax.data import manifest
from bert_jax.data.manifest import Records
from bert_jax.data.tfrecords import Shard, Split, blank_batch
from bert_jax.errors import UserError
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.heads import MaskedLM, PretrainingModel
from bert_jax.tasks import adapt, records
from bert_jax.training import hosts
from bert_jax.training.task import Evaluation, Metrics, Outline, Task, weighted
from bert_jax.weights.source import Source

_log = logging.getLogger(__name__)


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if config.mode == "predict":
        raise UserError("mode=predict is for fine-tuning. Use bert_jax.load(...).fill_mask(text).")
    has_nsp_head = functools.cache(lambda: "nsp" in source.read_params())
    with hosts.first_then_others("records"):
        if adapt.names_text(config):
            found = adapt.prepared(config, source, folder, has_nsp_head)
        else:
            found = records.find(config, source, folder)
    found = records.checked(config, source, found)
    phases = records.phases(config, found, jax.device_count()) if config.mode == "train" else []
    for p in (phase for phase in phases if phase.first < phase.last):
        size = f"{p.split.rows:,} rows of {p.split.shape.length} tokens"
        _log.info("Steps %d to %d: %s.", p.first + 1, p.last, size)
    return _task(config, source, found, phases, _has_pairs(found), has_nsp_head)


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    """The shapes are those of the records in `data.dir`, or else those that `prepare` makes."""
    data, folder = config.data, paths.absolute(config.data.dir or records.default_folder())
    if (folder / manifest.MANIFEST_FILE).exists() and (data.dir or not data.raw_text):
        found = manifest.read_manifest(folder, source.tokenizer)
        pairs = _has_pairs(found)
    else:
        recipe = embedded.RECIPE if data.embedded else Recipe()
        lengths = (data.max_length,) if data.raw_text else recipe.max_lengths
        shard = Shard("", config.train.batch_size, 0)
        found = Records(tuple(Split(row_shape(n, recipe), (shard,)) for n in lengths))
        pairs = data.nsp is not False
    phases = records.phases(config, records.checked(config, source, found), device_count)
    batches = [
        blank_batch(records.stored_or_redrawn(config, found, p.split.shape)[1], p.batch_size)
        for p in phases
        if p.first < p.last
    ]
    return _task(config, source, found, phases, pairs, lambda: False), batches


def _has_pairs(found: Records) -> bool:
    return bool(next(records.every_row((found.train + found.dev)[0], 1))["type_ids"].any())


def _task(
    config: ConfigDict,
    source: Source,
    found: Records,
    phases: Sequence[records.Phase],
    pairs: bool,
    has_nsp_head: Callable[[], bool],
) -> Task:
    if pairs and source.config.type_count == 1:
        raise UserError(f"{source.name} has one token type, and sentence pairs need two.")
    # Without pairs, a source's NSP head is not trained, but it stays with the model.
    model = (PretrainingModel if pairs or has_nsp_head() else MaskedLM)(source.config)

    def apply(params: Params, batch: Batch, seeds: Seeds) -> tuple[Metrics, dict[str, jax.Array]]:
        logits: Any = model.apply({"params": params}, batch, seeds)
        mlm_logits, nsp_logits = logits if isinstance(logits, tuple) else (logits, None)
        metrics = _mlm_metrics(mlm_logits, batch, source, found)
        return metrics | (_nsp_metrics(nsp_logits, batch) if pairs else {}), {}

    def initialise(params: Params) -> Params:
        if not config.train.unigram_bias or found.token_counts is None:
            return params
        return params | {"mlm": params["mlm"] | {"bias": _log_frequencies(found, source)}}

    # "dev" has the length that training ends on; the others are named by theirs.
    last = ([p.split for p in phases if p.first < p.last] or found.dev)[-1].shape.length
    by_distance = sorted(found.dev, key=lambda split: abs(split.shape.length - last))
    height = max(1, config.train.batch_size // config.train.accumulation)
    evaluations = {
        f"dev_{split.shape.length}" if i else "dev": Evaluation(
            functools.partial(records.every_row, split, height), lambda means, _: means
        )
        for i, split in enumerate(by_distance)
    }
    return Task(
        model=model,
        sample=blank_batch((found.train + found.dev)[0].shape, 1),
        apply=apply,
        losses={"mlm_loss": 1, "nsp_loss": 1} if pairs else {"mlm_loss": 1},
        steps=phases[-1].last if phases else 0,
        batches=functools.partial(records.batches, config, source, found, phases),
        evaluations=evaluations,
        fingerprint=found.fingerprint,
        initialise=initialise,
        work=lambda step: sum(phase.tokens_until(step) for phase in phases),
        phase_ends=tuple(phase.last for phase in phases),
    )


def _mlm_metrics(logits: jax.Array, batch: Batch, source: Source, found: Records) -> Metrics:
    labels, weights = batch["mlm_labels"].ravel(), batch["mlm_weights"].ravel()
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=0)
    # Kept and random tokens can be copied or spotted. Only [MASK] shows use of the context.
    shown = jnp.take_along_axis(batch["token_ids"], batch["mlm_places"], 1).ravel()
    masked = weights * (shown == source.tokenizer.mask_id)
    metrics = {
        "mlm_loss": weighted(losses, weights),
        "mlm_accuracy": weighted(100 * (jnp.argmax(logits, 0) == labels), weights),
        "mask_loss": weighted(losses, masked),
    }
    if found.token_counts is not None:
        metrics["unigram_loss"] = weighted(-_log_frequencies(found, source)[labels], masked)
    return metrics


def _nsp_metrics(logits: jax.Array, batch: Batch) -> Metrics:
    labels, weights = batch["nsp_labels"], batch["example_weights"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return {
        "nsp_loss": weighted(losses, weights),
        "nsp_accuracy": weighted(100 * (jnp.argmax(logits, -1) == labels), weights),
    }


def _log_frequencies(found: Records, source: Source) -> jax.Array:
    """The unigram model of the training text, with add-one smoothing."""
    assert found.token_counts is not None
    counts = np.pad(found.token_counts, (0, source.config.vocab_size - len(source.tokenizer))) + 1
    return jnp.asarray(np.log(counts / counts.sum()), jnp.float32)
