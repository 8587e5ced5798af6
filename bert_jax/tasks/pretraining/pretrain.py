"""Pre-training: joins records to an objective."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import Draft, rules
from bert_jax.corpus import embedded
from bert_jax.corpus.recipe import Recipe
from bert_jax.corpus.shards import row_shape
from bert_jax.data import manifest
from bert_jax.data.manifest import Records
from bert_jax.data.pretraining import Phase, sources_in
from bert_jax.data.tfrecords import Shard, Split, blank_batch
from bert_jax.errors import UserError
from bert_jax.io.memory import InMemory, json_line
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.objectives import distil, electra, initialization, lm, mlm, span
from bert_jax.objectives.objective import EVALUATION_ONLY, Objective, ObjectiveInputs, Options
from bert_jax.runtime import devices, hosts
from bert_jax.storage.source import Source
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.tasks.pretraining import (
    causal_start,
    mixture,
    model,
    pretrain_records,
    probes,
    raw_text,
)
from bert_jax.training.task import About, Metrics, Outline, Task

MakeObjective = Callable[[ObjectiveInputs], Objective]

_OBJECTIVES: dict[str, MakeObjective] = {
    "mlm": mlm.make,
    "lm": lm.make,
    "span": span.make,
    "electra": electra.make,
    "distil": distil.make,
}

_log = logging.getLogger(__name__)


def build(
    config: ConfigDict, source: Source, workdir: epath.Path, objective: MakeObjective | None = None
) -> Task:
    """Pre-training on the config's records, with their phases and masks.

    `source` is the model to start from: its config, its tokenizer and any weights. `objective`
    takes the place of the one that `objective.name` names.
    """
    if config.mode == "predict":
        raise UserError("mode=predict is for fine-tuning. Use bert_jax.load(...).fill_mask(text).")
    # If every host looked at every shard, a large slice would exceed a bucket's rate of requests.
    stored = hosts.by_first(lambda: find_records(config, source, workdir).to_json())
    return on_records(config, source, Records.from_json(stored), objective)


def find_records(
    config: ConfigDict, source: Source, workdir: epath.Path, make: bool = True
) -> Records:
    """The records that the config leads to. With `make`, raw text is prepared in the workdir."""
    model.check_objective(config, source)
    if raw_text.names_text(config):
        return raw_text.prepared(config, source, workdir, make)
    return pretrain_records.find(config, source, workdir)


def on_records(
    config: ConfigDict, source: Source, records: Records, objective: MakeObjective | None = None
) -> Task:
    pretrain_records.check(config, source, records)
    phases = []
    if config.mode == "train":
        if config.model.lengthen and source.objective.earlier_limit:
            pretrain_records.check_reach(records, source.objective.earlier_limit)
        phases = pretrain_records.phases(config, records, jax.device_count())
    weights = mixture.weights(config, len(records.sources) or 1, phases[-1].last if phases else 0)
    for phase in (active := [phase for phase in phases if phase.first < phase.last]):
        steps = f"Steps {phase.first + 1} to {phase.last}" if len(phases) > 1 else "The records"
        _log.info(f"{steps}: {phase.split.rows:,} rows of {phase.split.shape.length} tokens.")
        reach = mixture.reach(records, weights, phase)
        manifest.warn_of_short_documents([dataclasses.replace(phase.split, reach=reach)])
    if active:
        mixture.describe(records, weights, active)
    task = _task(config, source, records, phases, lambda: "nsp" in source.read_params(), objective)
    return probes.added(causal_start.added(task, config), config, source)


def _task(
    config: ConfigDict,
    source: Source,
    records: Records,
    phases: Sequence[Phase],
    has_nsp_head: Callable[[], bool],
    make_objective: MakeObjective | None = None,
) -> Task:
    """A phase is the steps on rows of one length. Evaluation has none."""
    active = [phase for phase in phases if phase.first < phase.last]
    reader = pretrain_records.reader(config, source, records, phases)
    unigram = _log_frequencies(records.token_counts, source)
    pairs = pretrain_records.pair_labels(config, records)
    # Only a run that makes the model longer reports its loss before and past the old limit.
    limit = source.objective.earlier_limit if config.model.lengthen else None
    state = dataclasses.replace(source.objective, earlier_limit=limit)
    source = dataclasses.replace(source, objective=state)
    inputs = ObjectiveInputs(Options(**config.objective), source, pairs, unigram, has_nsp_head)
    objective = (make_objective or _OBJECTIVES[config.objective.name])(inputs)
    main_score = objective.main_score or next(iter(objective.losses))
    folders = list(sources_in(records, (records.dev or records.train)[0]))

    def apply(params: Params, batch: Batch, seeds: Seeds) -> tuple[Metrics, dict[str, jax.Array]]:
        metrics = objective.metrics(params, batch, seeds)  # The seeds are None in evaluation.
        if "sources" in batch:  # A held-out batch of a mixture.
            name = "mask_loss" if "mask_loss" in metrics else main_score
            total, count = metrics[name]
            for folder, mark in zip(folders, batch["sources"].max(0), strict=True):
                metrics[f"{name}/{folder}"] = total * mark, count * mark
        left_out = set() if seeds is None else set(EVALUATION_ONLY) - set(objective.losses)
        return {name: metric for name, metric in metrics.items() if name not in left_out}, {}

    def initialise(params: Params) -> Params:
        params = initialization.with_std(params, source.config, config.train.init_std)
        if config.train.unigram_bias and unigram is not None:
            params = initialization.with_biases(params, unigram)
        if config.train.near_start:
            params = initialization.with_near_attention(params, source.config)
        return params

    longest_row = state.longest_row
    if active and (longest_row or source.is_random):
        longest_row = max(longest_row or 0, *(phase.split.shape.length for phase in active))
    reaches = state.reaches or (((0, limit),) if limit else ())
    if reaches or source.is_random:
        reaches += tuple((x.first, mixture.reach(records, reader.weights, x)) for x in active)
    state = dataclasses.replace(
        objective.state, earlier_limit=limit, longest_row=longest_row, reaches=reaches
    )
    evaluations = pretrain_records.evaluations(config, reader, phases, objective.needs_own_masks)
    is_adapting = config.init and config.data.raw_text and config.objective.name == "mlm"
    # A recipe may mask in any way, and all of them predict [MASK].
    ranks_by_masks = main_score == "mlm_loss" and not make_objective
    # Losses compare only in the same tokens.
    held_out = (
        f"{config.data.dev or config.data.train or config.data.dir} {source.tokenizer.fingerprint}"
    )
    about = About(
        "mask_loss" if ranks_by_masks else main_score,
        dev_texts=hashlib.sha256(held_out.encode()).hexdigest(),
        objective=state,
    )
    own_rows = functools.partial(devices.host_rows, config.mesh.fsdp)
    return Task(
        model=objective.model,
        sample=blank_batch((records.train + records.dev)[0].shape, 1),
        apply=apply,
        losses=objective.losses,
        steps=phases[-1].last if phases else 0,
        batches=lambda start: reader.training(phases, start, own_rows),
        evaluations=evaluations,
        fingerprint=records.fingerprint,
        initialise=initialise,
        phase_ends=tuple(phase.last for phase in phases),
        data_changes=(reader.weights.decay_start,) if reader.weights.in_decay else (),
        flops=objective.flops,
        epoch_steps=math.ceil(active[0].split.rows / active[0].batch_size) if active else 0,
        best_by=main_score if is_adapting and "dev" in evaluations else "",
        largest_batches=lambda: [blank_batch(reader.shape(p), p.batch_size) for p in active],
        about=about,
    )


def _log_frequencies(token_counts: np.ndarray | None, source: Source) -> jax.Array | None:
    """The unigram model of the training text, with add-one smoothing."""
    if token_counts is None:
        return None
    counts = np.pad(token_counts, (0, source.config.vocab_size - len(source.tokenizer))) + 1
    return jnp.asarray(np.log(counts / counts.sum()), jnp.float32)


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    """The shapes are those of the records in `data.dir`, or else those that `prepare` makes."""
    model.check_objective(config, source)
    data = config.data
    if folders := pretrain_records.existing_folders(config):
        records = mixture.read(config, folders, source.tokenizer)
    else:
        recipe = pretrain_records.with_wanted_pairs(
            config, embedded.RECIPE if data.embedded else Recipe()
        )
        is_text = data.raw_text and (data.dir or data.train or not data.embedded)
        lengths = raw_text.row_lengths(config) if is_text else recipe.max_lengths
        shard = Shard("", config.train.batch_size, 0)
        splits = tuple(Split(row_shape(n, recipe), (shard,)) for n in lengths)
        records = Records(splits, token_counts=np.ones(len(source.tokenizer)), pairs=recipe.pairs)
    pretrain_records.check(config, source, records)
    phases = pretrain_records.phases(config, records, device_count)
    task = causal_start.added(_task(config, source, records, phases, lambda: False), config)
    assert task.largest_batches
    return task if folders else dataclasses.replace(task, epoch_steps=0), task.largest_batches()


def _choose(draft: Draft, source: Source) -> None:
    raw_text.choose_length(draft, source)
    pretrain_records.choose_masks(draft)


TASK = TaskKind(
    build,
    outline,
    locate=pretrain_records.locate,
    learn_vocabulary=raw_text.learnt_vocabulary,
    open_model=model.open_model,
    choose=_choose,
    budget=lambda draft, _: rules.FURTHER_PRETRAINING if draft["data.raw_text"] else None,
    in_memory=InMemory("a text", lambda fields, _: json_line(["text"], fields)),
    fine_tunes=False,
)
