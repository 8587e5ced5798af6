"""From pre-training's keys to its records, its phases and its masks."""

import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Sequence

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft, flatten
from bert_jax.config.keys import STEPS
from bert_jax.corpus import embedded
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import manifest, mixing
from bert_jax.data.manifest import Records
from bert_jax.data.masking import Masking
from bert_jax.data.pretraining import MaskRateSchedule, Phase, Reader, every_row
from bert_jax.data.tfrecords import Split
from bert_jax.errors import UserError
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.source import Source
from bert_jax.tasks.pretraining import mixture
from bert_jax.text import writing_systems
from bert_jax.training import chunks
from bert_jax.training.schedule import Schedule
from bert_jax.training.task import Evaluation

# The flag of `prepare` for each value of `data.pairs` that needs one.
_PAIR_FLAGS = {"none": " --no-nsp", "sop": " --sentence-order"}

_SAMPLED_ROWS = 256
# The passes of the paper's records.
_ENOUGH_MASKS = 10

_log = logging.getLogger(__name__)


class NoRecords(UserError):
    """They have not been made yet."""


def default_folder() -> epath.Path:
    return paths.root() / "records" / "pretrain"


def existing_folders(config: ConfigDict) -> list[epath.Path]:
    """Those of the whole records that the config leads to, if they are all there."""
    if not config.data.dir and config.data.raw_text or config.data.dir.startswith("hf://"):
        return []
    folders = paths.listed(config.data.dir or str(default_folder()))
    return folders if all((x / manifest.MANIFEST_FILE).exists() for x in folders) else []


def choose_masks(draft: Draft) -> None:
    """Records of few passes have too few masks to be read again and again."""
    if draft.is_unset("data.redraw_masks") and draft["mode"] == "train":
        listed = (x / manifest.MANIFEST_FILE for x in existing_folders(draft.locked()))
        if any(paths.read_json(file)["recipe"]["dupe_factor"] < _ENOUGH_MASKS for file in listed):
            draft.choose("data.redraw_masks", True, "since the records have few passes")


def named_vocabulary(config: ConfigDict) -> str:
    if config.model.replace_vocab and config.vocab:
        return config.vocab
    return config.init or config.vocab or config.objective.teacher


def with_wanted_pairs(config: ConfigDict, recipe: Recipe) -> Recipe:
    """For records that a run makes itself."""
    pairs = config.data.pairs
    return dataclasses.replace(recipe, nsp=pairs != "none", sentence_order=pairs == "sop")


def pair_labels(config: ConfigDict, records: Records) -> str:
    """What there is to learn about pairs: "nsp", "sop" or nothing."""
    if (pairs := records.pairs) is None:
        pairs = (
            "nsp" if next(every_row((records.train + records.dev)[0], 1))["type_ids"].any() else ""
        )
    if (wanted := config.data.pairs) == "none":
        if pairs:
            _log.info("The records have sentence pairs, whose loss this config leaves out.")
        return ""
    if wanted not in ("any", pairs):
        how = "with --sentence-order" if wanted == "sop" else "without --no-nsp or --sentence-order"
        raise UserError(
            f"data.pairs is {wanted}, and the records have no such pairs. Make others by bert-jax "
            f"prepare {how}, or train on these with data.pairs=any."
        )
    return pairs


def require(config: ConfigDict) -> None:
    """Says how to make records if there are none, before a model is fetched for them."""
    data, folders = config.data, paths.listed(config.data.dir) if config.data.dir else []
    for folder in (x for x in folders if not (x / manifest.MANIFEST_FILE).exists()):
        unfinished = (folder / manifest.UNFINISHED_FILE).exists()
        if unfinished or len(folders) > 1 or not _loose_files(folder):
            vocab = named_vocabulary(config) or data.usual_vocab or "google-bert/bert-base-uncased"
            flags = f"--vocab {vocab}{_PAIR_FLAGS.get(data.pairs, '')} {data.usual_flags}"
            raise NoRecords(
                f"There are no {'whole ' * unfinished}records in {folder}. Make them with\n"
                f"  bert-jax prepare TEXT... {flags} --output {folder}\n"
                "or name other records with --config.data.dir."
            )


def _loose_files(folder: epath.Path) -> list[epath.Path]:
    if not folder.is_dir():
        return [folder] if folder.exists() else []
    return sorted(file for file in folder.iterdir() if ".tfrecord" in file.name)


def find(config: ConfigDict, source: Source, workdir: epath.Path) -> Records:
    def survey(files: list[epath.Path], name: str) -> tuple[Split, ...]:
        return (manifest.survey(files, source.tokenizer, workdir / f"{name}_record_counts.json"),)

    require(config)
    data, folder, records = config.data, paths.absolute(config.data.dir), Records()
    if data.dir and (folders := existing_folders(config)):
        records = mixture.read(config, folders, source.tokenizer)
        if records.sources and (data.train or data.dev):
            raise UserError("data.dir names several folders. Leave out data.train and data.dev.")
    elif data.dir and not data.train:
        records = Records(survey(_loose_files(folder), "train"))
    if data.train:
        files = paths.find_files(data.train)
        records = Records(
            survey(files, "train"), records.dev, pairs=manifest.pairs_beside(files[0])
        )
    if data.dev:
        files = paths.find_files(data.dev)
        pairs = records.pairs if records.train else manifest.pairs_beside(files[0])
        records = dataclasses.replace(records, dev=survey(files, "dev"), pairs=pairs)
    return records


def check(config: ConfigDict, source: Source, records: Records) -> None:
    mixture.weights(config, len(records.sources) or 1)
    if config.mode == "train" and not records.train:
        raise UserError("There are no training records. Set data.dir or data.train.")
    if config.mode == "eval" and not records.dev:
        _log.info("There is no held-out split, so the training records are evaluated, as train.")
    if config.mode == "train" and config.data.mask_smoothing and records.token_counts is None:
        raise UserError("data.mask_smoothing needs the token counts of a data.dir. Set it to 0.")
    if (config.data.whole_word or config.data.mask_spans) and records.token_counts is not None:
        writing_systems.warn_of_unspaced_words(source.tokenizer, records.token_counts)
    longest = max(split.shape.length for split in records.train + records.dev)
    if longest > source.config.max_positions:
        own = "data.max_length" if config.model.lengthen else "model.max_positions, without init"
        raise UserError(
            f"The records have rows of {longest}, and the model only {source.config.max_positions} "
            f"positions. Prepare shorter rows, or raise {own}."
        )
    teacher = source.objective.teacher if config.objective.name == "distil" else None
    if teacher and teacher.position_table and longest > teacher.max_positions:
        raise UserError(
            f"The records have rows of {longest}, and objective.teacher only "
            f"{teacher.max_positions} positions. Use shorter rows, or a longer teacher."
        )


def check_reach(records: Records, limit: int) -> None:
    """Positions start again with each packed example, so full rows need not train new ones."""
    split = max(records.train, key=lambda split: split.shape.length)
    if split.shape.length <= limit:
        raise UserError(
            f"The records have rows of {split.shape.length}, so they would train no position past "
            f"the model's {limit}. Prepare longer rows, or name raw text as data.train."
        )
    split = max(mixing.splits_of(records, split.shape.length), key=lambda own: own.reach)
    sample = next(every_row(split, _SAMPLED_ROWS))
    share = np.mean(sample["positions"][sample["segment_ids"] > 0] >= limit)
    if share < (1 - limit / split.shape.length) / 10:
        _log.warning(
            f"Only {share:.1%} of the tokens lie past position {limit}, so the new positions will "
            "hardly be trained. Use longer documents, or data.document=file."
        )


def phase_sizes(config: ConfigDict, lengths: Sequence[int]) -> list[tuple[float, int]]:
    """For each length, its share of the steps and its batch size."""
    train, lengths = config.train, list(lengths)
    shares = train.phases if len(lengths) > 1 else (1.0,)
    if len(shares) != len(lengths) or min(shares) < 0 or not math.isclose(sum(shares), 1):
        raise UserError(
            f"train.phases is {train.phases}. Give a share of the steps for each of the records' "
            f"lengths {lengths}, adding up to 1."
        )
    for key in "train.phase_batches", "optimizer.phase_rates", "optimizer.phase_warmups":
        values = flatten(config)[key]
        if values and (len(values) < len(lengths) or min(values) < 0):
            raise UserError(f"{key} is {values}. Give a number, 0 or more, for each of {lengths}.")
    sizes = [round(train.batch_size * x) for x in train.phase_batches or [1] * len(lengths)]
    return list(zip(shares, sizes, strict=False))


def is_by_epochs(config: ConfigDict) -> bool:
    """Whether the run's length depends on the size of its data."""
    train = config.train
    # Whichever of the two the config file leaves at 0 is the user's override.
    epochs_win = train.epochs and not config.data.get("raw_text", True)
    return not train.get("tokens") and bool(epochs_win or not train.steps)


def phases(config: ConfigDict, records: Records, device_count: int) -> list[Phase]:
    """One for each length. A phase whose share rounds to no step is empty."""
    train, lengths = config.train, [split.shape.length for split in records.train]
    shares, sizes = zip(*phase_sizes(config, lengths), strict=True)
    if misfit := batch_misfit(train.batch_size, sizes, device_count, 1):
        raise UserError(misfit)
    steps = train.steps
    if is_by_epochs(config):
        steps = math.ceil(train.epochs * records.train[0].rows / sizes[0])
    if train.tokens:
        in_step = sum(math.prod(each) for each in zip(shares, sizes, lengths, strict=False))
        if (steps := math.ceil(round(train.tokens / in_step, 6))) > STEPS[1]:
            raise UserError(f"train.tokens makes {steps:,} steps. Lower it, or raise the batch.")
    ends = [round(steps * share) for share in itertools.accumulate(shares)]
    return [Phase(*each) for each in zip(records.train, sizes, [0, *ends], ends, strict=False)]


def batch_misfit(batch_size: int, sizes: Sequence[int], device_count: int, parts: int) -> str:
    """Why a phase's batch does not divide among the devices and chunks, and what would mend it."""
    unit = device_count * parts

    def odd_sizes(parts: int) -> list[int]:
        return [n for n in sizes if not n or chunks.padded_rows(n, device_count, parts) != n]

    if not (odd := odd_sizes(parts)):
        return ""
    cause = f"train.batch_size is {batch_size}"
    if odd[0] != batch_size:
        cause += f", and train.phase_batches makes that {odd[0]} rows in one phase"
    cause += f", which does not divide by {device_count} device(s)"
    cause += f" x train.accumulation {parts}." if parts > 1 else "."
    if 0 in sizes:
        return f"{cause} Raise that phase's factor in train.phase_batches."
    if not odd_sizes(1):
        return f"{cause} Leave train.accumulation unset, which changes no update."
    # Every phase's batch grows in proportion to train.batch_size.
    multiple = math.lcm(*(batch_size * unit // math.gcd(batch_size * unit, n) for n in sizes))
    remedy = f"Make train.batch_size a multiple of {multiple}"
    if set(sizes) != {batch_size}:
        remedy += f", or change train.phase_batches so that each phase has a multiple of {unit}"
    return f"{cause} {remedy}."


def wanted_masking(config: ConfigDict, stored: Masking) -> Masking:
    data = config.data
    return Masking(
        stored.rate if data.mask_rate is None else data.mask_rate,
        data.mask_shares or stored.shares,
        stored.whole_word if data.whole_word is None else data.whole_word,
        data.mask_spans or stored.spans,
        stored.by_span if data.mask_by_span is None else data.mask_by_span,
    )


def reader(config: ConfigDict, source: Source, records: Records, phases: Sequence[Phase]) -> Reader:
    data, scheme, rate_schedule = config.data, wanted_masking(config, records.masking), None
    if data.final_mask_rate and phases:
        schedule = Schedule.of(config.optimizer, phases[-1].last)
        rate_schedule = MaskRateSchedule(data.final_mask_rate, schedule.decay_start, schedule.steps)
    draws = (
        source.config.dropout or source.config.attention_dropout or config.objective.name != "mlm"
    )
    redrawing = data.redraw_masks, data.mask_smoothing, config.seed
    weights = mixture.weights(config, len(records.sources) or 1, phases[-1].last if phases else 0)
    return Reader(records, source.tokenizer, scheme, *redrawing, rate_schedule, not draws, weights)


def evaluations(
    config: ConfigDict, reader: Reader, phases: Sequence[Phase], needs_own_masks: bool
) -> dict[str, Evaluation]:
    """One for each length. `dev` is that at the length which training ends on."""
    records, batch_size = reader.records, config.train.batch_size
    # Without held-out records, `mode=eval` scores those of training, under their own name.
    name, splits = ("dev", records.dev) if records.dev or phases else ("train", records.train)
    active = [phase.split for phase in phases if phase.first < phase.last]
    last_length = (active or splits)[-1].shape.length
    sizes = {phase.split.shape.length: phase.batch_size for phase in phases}
    if not phases and len(factors := config.train.phase_batches) >= len(splits):
        scaled = zip(splits, factors, strict=False)
        sizes = {split.shape.length: round(batch_size * factor) for split, factor in scaled}
    remask, by_name = needs_own_masks or bool(reader.masking.spans), dict[str, Evaluation]()
    for split in sorted(splits, key=lambda split: abs(split.shape.length - last_length)):
        rows = max(1, min(sizes.get(split.shape.length, batch_size), split.rows))
        batches = functools.partial(reader.held_out, split, rows, remask)
        key = f"{name}_{split.shape.length}" if by_name else name
        by_name[key] = Evaluation(batches, lambda means, _: means, records.fingerprint)
    return by_name


def locate(draft: Draft) -> None:
    config = draft.locked()
    data = config.data
    if not (data.dir or data.train or data.dev):
        if data.embedded:
            named = named_vocabulary(config)
            tokenizer = open_tokenizer(named, config.lowercase) if named else None
            recipe = with_wanted_pairs(config, embedded.RECIPE)
            draft.change("data.dir", str(embedded.embedded_records(tokenizer, recipe)))
        elif data.raw_text:
            raise NoRecords(
                "There is no text. Name files or a folder with --config.data.train, or records "
                "with --config.data.dir."
            )
        else:
            draft.change("data.dir", str(default_folder()))
    elif "," in data.dir:
        draft.change("data.dir", ",".join(map(str, paths.listed(data.dir))))
    if not data.raw_text:
        require(draft.locked())
