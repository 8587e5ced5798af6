"""Pre-training: the masked language model and next-sentence prediction (section 3.1)."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.data import manifest, stream
from bert_jax.data.manifest import Records
from bert_jax.data.packing import pad_rows
from bert_jax.data.tfrecords import Split, read_in_order
from bert_jax.errors import UserError
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.heads import PretrainingModel
from bert_jax.training.task import Arrays, Evaluation, Metrics, Task, weighted
from bert_jax.weights.source import Source

_log = logging.getLogger(__name__)


def default_records() -> epath.Path:
    return paths.root() / "records" / "pretrain"


def require_records(config: ConfigDict) -> None:
    """Says how to make records if there are none, before a model is fetched for them."""
    folder = paths.absolute(config.data.dir)
    if config.data.dir and not (folder / manifest.MANIFEST_FILE).exists():
        unfinished = (folder / manifest.UNFINISHED_FILE).exists()
        if unfinished or not _loose_files(folder):
            vocab = config.init or "google-bert/bert-base-uncased"
            raise UserError(
                f"There are no {'whole ' * unfinished}records in {folder}. Make them with\n"
                f"  bert-jax prepare TEXT... --vocab {vocab} --output {folder} "
                "--max-length 128,512\n"
                "or name other records with --config.data.dir."
            )


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if config.mode == "predict":
        raise UserError("mode=predict is for fine-tuning. Use bert_jax.load(...).fill_mask(text).")
    records = _find_records(config, source, folder)
    model = PretrainingModel(source.config)
    batch_size, parts = config.train.batch_size, config.train.accumulation
    phases = _phases(config, records) if config.mode == "train" else []

    def apply(params: Params, batch: Batch, seeds: Seeds) -> tuple[Metrics, dict[str, jax.Array]]:
        logits: Any = model.apply({"params": params}, batch, seeds)
        mlm_logits, nsp_logits = logits
        labels, weights = batch["mlm_labels"].ravel(), batch["mlm_weights"].ravel()
        mlm = optax.softmax_cross_entropy_with_integer_labels(mlm_logits, labels, axis=0)
        nsp = optax.softmax_cross_entropy_with_integer_labels(nsp_logits, batch["nsp_labels"])
        pairs = batch["example_weights"]
        # Kept and random tokens can be copied or spotted. Only [MASK] shows use of the context.
        shown = jnp.take_along_axis(batch["token_ids"], batch["mlm_places"], 1).ravel()
        masked = weights * (shown == source.tokenizer.mask_id)
        metrics = {
            "mlm_loss": weighted(mlm, weights),
            "mlm_accuracy": weighted(100 * (jnp.argmax(mlm_logits, 0) == labels), weights),
            "nsp_loss": weighted(nsp, pairs),
            "nsp_accuracy": weighted(
                100 * (jnp.argmax(nsp_logits, -1) == batch["nsp_labels"]), pairs
            ),
            "mask_loss": weighted(mlm, masked),
        }
        if records.token_counts is not None:
            unigram = -_log_frequencies(records, source)[labels]
            metrics["unigram_loss"] = weighted(unigram, masked)
        return metrics, {}

    def batches(start: int) -> Iterator[Arrays]:
        for split, first, last in phases:
            if start < last:
                begin, end = max(start - first, 0), last - first
                yield from stream.training_batches(split, batch_size, config.seed, begin, end)

    def initialise(params: Params) -> Params:
        if not config.train.unigram_bias or records.token_counts is None:
            return params
        return params | {"mlm": params["mlm"] | {"bias": _log_frequencies(records, source)}}

    # "dev" has the length that training ends on; the others are named by theirs.
    last = phases[-1][0].shape.length if phases else records.dev[-1].shape.length
    by_distance = sorted(records.dev, key=lambda split: abs(split.shape.length - last))
    evaluations = {
        f"dev_{split.shape.length}" if i else "dev": Evaluation(
            functools.partial(_every_row, split, max(1, batch_size // parts)),
            lambda means, _: means,
        )
        for i, split in enumerate(by_distance)
    }
    return Task(
        model=model,
        sample=next(_every_row((records.train + records.dev)[0], 1)),
        apply=apply,
        losses={"mlm_loss": 1, "nsp_loss": 1},
        steps=phases[-1][2] if phases else 0,
        batches=batches,
        evaluations=evaluations,
        fingerprint=records.fingerprint,
        initialise=initialise,
        work=lambda step: sum(s.shape.length * max(0, min(step, b) - a) for s, a, b in phases),
    )


def _loose_files(folder: epath.Path) -> list[epath.Path]:
    if not folder.is_dir():
        return [folder] if folder.exists() else []
    return sorted(file for file in folder.iterdir() if ".tfrecord" in file.name)


def _find_records(config: ConfigDict, source: Source, workdir: epath.Path) -> Records:
    def survey(files: list[epath.Path], name: str) -> tuple[Split, ...]:
        return (manifest.survey(files, source.tokenizer, workdir / f"{name}_record_counts.json"),)

    data, folder, found = config.data, paths.absolute(config.data.dir), Records()
    if data.dir and (folder / manifest.MANIFEST_FILE).exists():
        found = manifest.read_manifest(folder, source.tokenizer)
    elif data.dir and not data.train:
        found = Records(survey(_loose_files(folder), "train"))
    train = survey(paths.find_files(data.train), "train") if data.train else found.train
    dev = survey(paths.find_files(data.dev), "dev") if data.dev else found.dev

    if config.mode == "train" and not train:
        raise UserError("There are no training records. Set data.dir or data.train.")
    if config.mode == "eval" and not dev:
        _log.info("There is no held-out split, so the training records are evaluated.")
        dev = train
    longest = max(split.shape.length for split in train + dev)
    if longest > source.config.max_positions:
        raise UserError(
            f"The records have rows of {longest}, and the model only {source.config.max_positions} "
            "positions. Prepare shorter rows, or without init raise model.max_positions."
        )
    if source.config.type_count == 1:
        raise UserError(f"{source.name} has one token type, and sentence pairs need two.")
    return Records(train, dev, None if data.train else found.token_counts)


def _phases(config: ConfigDict, records: Records) -> list[tuple[Split, int, int]]:
    """The records, first step and last step of each phase."""
    train, devices = config.train, jax.device_count()
    if train.batch_size % (devices * train.accumulation):
        raise UserError(
            f"train.batch_size is {train.batch_size}, which does not divide by {devices} device(s) "
            f"x train.accumulation {train.accumulation}. Make it a multiple of "
            f"{devices * train.accumulation}."
        )
    shares = train.phases if len(records.train) > 1 else (1.0,)
    lengths = [split.shape.length for split in records.train]
    if len(shares) != len(lengths) or min(shares) < 0 or not math.isclose(sum(shares), 1):
        raise UserError(
            f"train.phases is {train.phases}. Give a share of the steps for each of the records' "
            f"lengths {lengths}, adding up to 1."
        )
    steps = math.ceil(train.epochs * records.train[0].rows / train.batch_size) or train.steps
    ends = [round(steps * share) for share in itertools.accumulate(shares)]
    phases = [p for p in zip(records.train, [0, *ends], ends, strict=False) if p[1] < p[2]]
    for split, first, last in phases:
        _log.info(
            f"Steps {first + 1} to {last}: {split.rows:,} rows of {split.shape.length} tokens."
        )
    return phases


def _every_row(split: Split, size: int) -> Iterator[Arrays]:
    files = [shard.path for shard in split.shards]
    return (pad_rows(batch, size) for batch in read_in_order(files, split.shape, size))


def _log_frequencies(records: Records, source: Source) -> jax.Array:
    """The unigram model of the training text, with add-one smoothing."""
    assert records.token_counts is not None
    counts = np.pad(records.token_counts, (0, source.config.vocab_size - len(source.tokenizer))) + 1
    return jnp.asarray(np.log(counts / counts.sum()), jnp.float32)
