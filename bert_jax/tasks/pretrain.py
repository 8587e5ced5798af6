"""Pre-training: joins records to an objective."""

import dataclasses
import functools
import importlib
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
from bert_jax.data.pretraining import Phase
from bert_jax.data.tfrecords import Shard, Split, blank_batch
from bert_jax.errors import UserError
from bert_jax.model.encoder import Params
from bert_jax.objectives import initialization
from bert_jax.objectives.objective import Options, Setting
from bert_jax.runtime import hosts
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.source import Source
from bert_jax.tasks import adapt, pretrain_records
from bert_jax.training.task import Evaluation, Outline, Task

_log = logging.getLogger(__name__)


def locate(draft: Draft) -> None:
    config = draft.locked()
    data = config.data
    if not (data.dir or data.train or data.dev):
        if data.embedded:
            named = pretrain_records.named_vocabulary(config)
            tokenizer = open_tokenizer(named, config.lowercase) if named else None
            recipe = pretrain_records.with_wanted_pairs(config, embedded.RECIPE)
            draft.change("data.dir", str(embedded.embedded_records(tokenizer, recipe)))
        elif data.raw_text:
            raise pretrain_records.NoRecords(
                "There is no text. Name files or a folder with --config.data.train, or records "
                "with --config.data.dir."
            )
        else:
            draft.change("data.dir", str(pretrain_records.default_folder()))
    if not data.raw_text:
        pretrain_records.require(draft.locked())


def budget(draft: Draft, source: Source) -> rules.Budget | None:
    return rules.FURTHER_PRETRAINING if draft["data.raw_text"] else None


choose = adapt.choose_length


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    if config.mode == "predict":
        raise UserError("mode=predict is for fine-tuning. Use bert_jax.load(...).fill_mask(text).")
    # If every host looked at every shard, a large slice would exceed a bucket's rate of requests.
    found = hosts.by_first(lambda: find_records(config, source, folder).to_json())
    return on_records(config, source, Records.from_json(found))


def find_records(
    config: ConfigDict, source: Source, folder: epath.Path, make: bool = True
) -> Records:
    """Without `make`, raw text must have its records in the folder already."""
    _check_objective(config, source)
    if adapt.names_text(config):
        return adapt.prepared(config, source, folder, make)
    return pretrain_records.find(config, source, folder)


def on_records(config: ConfigDict, source: Source, found: Records) -> Task:
    found = pretrain_records.checked(config, source, found)
    if config.mode == "train" and config.model.lengthen and source.objective.earlier_limit:
        pretrain_records.check_reach(found, source.objective.earlier_limit)
    phases = (
        pretrain_records.phases(config, found, jax.device_count()) if config.mode == "train" else []
    )
    for p in (phase for phase in phases if phase.first < phase.last):
        size = f"{p.split.rows:,} rows of {p.split.shape.length} tokens"
        steps = f"Steps {p.first + 1} to {p.last}" if len(phases) > 1 else "The records"
        _log.info("%s: %s.", steps, size)
    return _task(config, source, found, phases, lambda: "nsp" in source.read_params())


def outline(config: ConfigDict, source: Source, device_count: int) -> Outline:
    """The shapes are those of the records in `data.dir`, or else those that `prepare` makes."""
    _check_objective(config, source)
    data = config.data
    if folder := pretrain_records.existing_folder(config):
        found = manifest.read_manifest(folder, source.tokenizer)
    else:
        recipe = pretrain_records.with_wanted_pairs(
            config, embedded.RECIPE if data.embedded else Recipe()
        )
        is_text = data.raw_text and (data.dir or data.train or not data.embedded)
        lengths = adapt.row_lengths(config) if is_text else recipe.max_lengths
        shard = Shard("", config.train.batch_size, 0)
        splits = tuple(Split(row_shape(n, recipe), (shard,)) for n in lengths)
        found = Records(splits, token_counts=np.ones(len(source.tokenizer)), pairs=recipe.pairs)
    phases = pretrain_records.phases(
        config, pretrain_records.checked(config, source, found), device_count
    )
    task = _task(config, source, found, phases, lambda: False)
    assert task.largest_batches
    return task if folder else dataclasses.replace(task, epoch_steps=0), task.largest_batches()


def _check_objective(config: ConfigDict, source: Source) -> None:
    name, direction = config.objective.name, source.config.direction
    if (name == "lm") == (direction == "both"):
        raise UserError(
            f"objective.name is {name}, and model.direction of {source.name} is {direction}. "
            "A one-way model goes with the objective lm, and any other with the rest."
        )
    if config.objective.teacher and name != "distil":
        raise UserError("objective.teacher goes with objective.name=distil. Use distilbert.py.")


def _task(
    config: ConfigDict,
    source: Source,
    found: Records,
    phases: Sequence[Phase],
    has_nsp_head: Callable[[], bool],
) -> Task:
    unigram = None if found.token_counts is None else _log_frequencies(found.token_counts, source)
    pairs = pretrain_records.pair_labels(config, found)
    reader = pretrain_records.reader(config, source, found, phases)
    limit = source.objective.earlier_limit if config.model.lengthen else None
    source = dataclasses.replace(
        source, objective=dataclasses.replace(source.objective, earlier_limit=limit)
    )
    setting = Setting(Options(**config.objective), source, pairs, unigram, has_nsp_head)
    module = importlib.import_module(f"bert_jax.objectives.{config.objective.name}")
    objective = module.make(setting)

    def initialise(params: Params) -> Params:
        params = initialization.with_std(params, source.config, config.train.init_std)
        if config.train.unigram_bias and unigram is not None:
            params = initialization.with_biases(params, unigram)
        return (
            initialization.with_near_attention(params, source.config)
            if config.train.near_start
            else params
        )

    # Without held-out records, `mode=eval` scores those of training, under their own name.
    name, scored = ("dev", found.dev) if found.dev or phases else ("train", found.train)
    # That name goes to the length that training ends on, and the others have theirs after it.
    active = [phase for phase in phases if phase.first < phase.last]
    last = (active[-1].split if active else scored[-1]).shape.length
    by_distance = sorted(scored, key=lambda split: abs(split.shape.length - last))
    sizes = {p.split.shape.length: p.batch_size for p in phases}
    if not phases and len(factors := config.train.phase_batches) >= len(scored):
        scaled = zip(scored, factors, strict=False)
        sizes = {split.shape.length: round(config.train.batch_size * x) for split, x in scaled}

    def height(split: Split) -> int:
        size = sizes.get(split.shape.length, config.train.batch_size)
        return max(1, min(size, split.rows))

    remask = objective.needs_own_masks or bool(reader.masking.spans)
    evaluations = {
        f"{name}_{split.shape.length}" if i else name: Evaluation(
            functools.partial(reader.held_out, split, height(split), remask),
            lambda means, _: means,
            found.fingerprint,
        )
        for i, split in enumerate(by_distance)
    }
    longest_row = source.objective.longest_row
    if active and (longest_row or source.read_params is dict):
        longest_row = max(longest_row or 0, *(phase.split.shape.length for phase in active))
    is_adapting = config.init and config.data.raw_text and config.objective.name == "mlm"
    return Task(
        model=objective.model,
        sample=blank_batch((found.train + found.dev)[0].shape, 1),
        apply=lambda params, batch, seeds: (objective.metrics(params, batch, seeds), {}),
        losses=objective.losses,
        steps=phases[-1].last if phases else 0,
        batches=functools.partial(reader.training, phases),
        host_batches=functools.partial(reader.training, phases),
        evaluations=evaluations,
        fingerprint=found.fingerprint,
        objective=dataclasses.replace(
            objective.state, earlier_limit=limit, longest_row=longest_row
        ),
        initialise=initialise,
        work=lambda step: sum(phase.tokens_until(step) for phase in phases),
        phase_ends=tuple(phase.last for phase in phases),
        flops=objective.flops,
        epoch_steps=math.ceil(active[0].split.rows / active[0].batch_size) if active else 0,
        best_by="mlm_loss" if is_adapting and "dev" in evaluations else "",
        largest_batches=lambda: [blank_batch(reader.shape(p), p.batch_size) for p in active],
    )


def _log_frequencies(token_counts: np.ndarray, source: Source) -> jax.Array:
    """The unigram model of the training text, with add-one smoothing."""
    counts = np.pad(token_counts, (0, source.config.vocab_size - len(source.tokenizer))) + 1
    return jnp.asarray(np.log(counts / counts.sum()), jnp.float32)
