"""Pre-training: the masked language model and next-sentence prediction (section 3.1)."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax.data.manifest import Records
from bert_jax.errors import UserError
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.heads import MaskedLM, PretrainingModel
from bert_jax.tasks import adapt, records
from bert_jax.training.task import Evaluation, Metrics, Task, weighted
from bert_jax.weights.source import Source


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if config.mode == "predict":
        raise UserError("mode=predict is for fine-tuning. Use bert_jax.load(...).fill_mask(text).")
    has_nsp_head = functools.cache(lambda: "nsp" in source.read_params())
    if adapt.names_text(config):
        found = adapt.prepared(config, source, folder, has_nsp_head)
    else:
        found = records.find(config, source, folder)
    found = records.checked(config, source, found)
    phases = records.phases(config, found) if config.mode == "train" else []
    sample = next(records.every_row((found.train + found.dev)[0], 1))
    pairs = bool(sample["type_ids"].any())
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
    last = (phases[-1].split if phases else found.dev[-1]).shape.length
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
        sample=sample,
        apply=apply,
        losses={"mlm_loss": 1, "nsp_loss": 1} if pairs else {"mlm_loss": 1},
        steps=phases[-1].last if phases else 0,
        batches=records.batches(config, source, found, phases),
        evaluations=evaluations,
        fingerprint=found.fingerprint,
        initialise=initialise,
        work=lambda step: sum(phase.tokens_until(step) for phase in phases),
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
