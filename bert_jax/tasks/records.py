"""What pre-training reads: which records, in which phases, with which masks."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.data import manifest, masking, stream
from bert_jax.data.manifest import Records
from bert_jax.data.masking import Masking
from bert_jax.data.packing import pad_rows
from bert_jax.data.tfrecords import Shape, Split, read_in_order
from bert_jax.errors import UserError
from bert_jax.training.task import Arrays
from bert_jax.weights.source import Source

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Phase:
    split: Split
    batch_size: int
    # The steps done before it, and at its end.
    first: int
    last: int

    def tokens_until(self, step: int) -> int:
        steps = max(0, min(step, self.last) - self.first)
        return steps * self.batch_size * self.split.shape.length


def default_folder() -> epath.Path:
    return paths.root() / "records" / "pretrain"


def require(config: ConfigDict) -> None:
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


def _loose_files(folder: epath.Path) -> list[epath.Path]:
    if not folder.is_dir():
        return [folder] if folder.exists() else []
    return sorted(file for file in folder.iterdir() if ".tfrecord" in file.name)


def find(config: ConfigDict, source: Source, workdir: epath.Path) -> Records:
    def survey(files: list[epath.Path], name: str) -> tuple[Split, ...]:
        return (manifest.survey(files, source.tokenizer, workdir / f"{name}_record_counts.json"),)

    require(config)
    data, folder, found = config.data, paths.absolute(config.data.dir), Records()
    if data.dir and (folder / manifest.MANIFEST_FILE).exists():
        found = manifest.read_manifest(folder, source.tokenizer)
    elif data.dir and not data.train:
        found = Records(survey(_loose_files(folder), "train"))
    if data.train:
        found = Records(survey(paths.find_files(data.train), "train"), found.dev)
    if data.dev:
        found = dataclasses.replace(found, dev=survey(paths.find_files(data.dev), "dev"))
    return found


def checked(config: ConfigDict, source: Source, found: Records) -> Records:
    if config.mode == "train" and not found.train:
        raise UserError("There are no training records. Set data.dir or data.train.")
    if config.mode == "eval" and not found.dev:
        _log.info("There is no held-out split, so the training records are evaluated.")
        found = dataclasses.replace(found, dev=found.train)
    longest = max(split.shape.length for split in found.train + found.dev)
    if longest > source.config.max_positions:
        raise UserError(
            f"The records have rows of {longest}, and the model only {source.config.max_positions} "
            "positions. Prepare shorter rows, or without init raise model.max_positions."
        )
    return found


def phases(config: ConfigDict, found: Records) -> list[Phase]:
    train, devices = config.train, jax.device_count()
    if train.batch_size % (devices * train.accumulation):
        raise UserError(
            f"train.batch_size is {train.batch_size}, which does not divide by {devices} device(s) "
            f"x train.accumulation {train.accumulation}. Make it a multiple of "
            f"{devices * train.accumulation}."
        )
    shares = train.phases if len(found.train) > 1 else (1.0,)
    lengths = [split.shape.length for split in found.train]
    if len(shares) != len(lengths) or min(shares) < 0 or not math.isclose(sum(shares), 1):
        raise UserError(
            f"train.phases is {train.phases}. Give a share of the steps for each of the records' "
            f"lengths {lengths}, adding up to 1."
        )
    # Whichever of the two the config file leaves at 0 is the user's override.
    by_epochs = math.ceil(train.epochs * found.train[0].rows / train.batch_size)
    steps = (train.steps or by_epochs) if config.data.raw_text else (by_epochs or train.steps)
    ends = [round(steps * share) for share in itertools.accumulate(shares)]
    result = [
        Phase(split, train.batch_size, first, last)
        for split, first, last in zip(found.train, [0, *ends], ends, strict=False)
        if first < last
    ]
    for p in result:
        size = f"{p.split.rows:,} rows of {p.split.shape.length} tokens"
        _log.info("Steps %d to %d: %s.", p.first + 1, p.last, size)
    return result


def wanted_masking(config: ConfigDict, stored: Masking) -> Masking:
    data = config.data
    return Masking(
        stored.rate if data.mask_rate is None else data.mask_rate,
        data.mask_shares or stored.shares,
        stored.whole_word if data.whole_word is None else data.whole_word,
    )


def batches(
    config: ConfigDict, source: Source, found: Records, all_phases: Sequence[Phase]
) -> Callable[[int], Iterator[Arrays]]:
    """The training batches from a step on."""
    scheme = wanted_masking(config, found.masking)
    redraw = config.data.redraw_masks or scheme != found.masking

    def predictions(shape: Shape) -> int:
        # At another rate, rounding may give each example of a row one more than its share.
        same = scheme.rate == found.masking.rate
        return shape.predictions if same else scheme.predictions(shape.length) + shape.slots

    def from_step(start: int) -> Iterator[Arrays]:
        for phase in (phase for phase in all_phases if start < phase.last):
            begin, end = max(start - phase.first, 0), phase.last - phase.first
            rows, slots = np.arange(phase.batch_size), predictions(phase.split.shape)
            read = stream.training_batches(phase.split, phase.batch_size, config.seed, begin, end)
            for step, batch in enumerate(read, phase.first + begin):
                if redraw:
                    clean, seed = masking.unmask(batch), [config.seed, step]
                    batch = masking.mask(clean, source.tokenizer, scheme, slots, seed, rows)
                yield batch

    return from_step


def every_row(split: Split, size: int) -> Iterator[Arrays]:
    files = [shard.path for shard in split.shards]
    return (pad_rows(batch, size) for batch in read_in_order(files, split.shape, size))
