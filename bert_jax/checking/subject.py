"""The run that a check tries: opened as `main` would, on its own data or on made-up rows."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.data.manifest import Records
from bert_jax.data.packing import Arrays, segment_layout
from bert_jax.errors import UserError
from bert_jax.planning.outline import outline, stand_in_tokenizer
from bert_jax.runner import resolve
from bert_jax.runner.job import Job
from bert_jax.runner.state import ResumePoint
from bert_jax.runtime import hosts
from bert_jax.storage.source import Source
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.pretraining import pretrain, pretrain_records, raw_text
from bert_jax.tasks.pretraining.pretrain_records import NoRecords
from bert_jax.tasks.registry import TASK_KINDS, builder_of
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.training.task import Task

# Of raw text, and of records that have no manifest. Each takes about a minute.
_MOST_BYTES_TO_PREPARE, _MOST_BYTES_TO_COUNT = 50e6, 1e9


@dataclasses.dataclass
class Data:
    """It writes only to `scratch`."""

    draft: Draft
    workdir: epath.Path
    scratch: epath.Path
    # Why the rows are made up. Empty: they are the run's own.
    lack: str = ""
    # Whether the user has named records that are not there.
    is_misnamed: bool = False
    records: Records | None = None

    @property
    def config(self) -> ConfigDict:
        return self.draft.locked()

    def open(self, mesh: Mesh, reads_checkpoint: bool = True) -> tuple[Job, ResumePoint | None]:
        """The job's folder is still the real workdir, which `starting_state` only reads."""
        job, past = resolve.open_job(
            self.draft, self.workdir, mesh, self._build, self._vocabulary, reads_checkpoint
        )
        if past and self.lack:
            raise hosts.OnAllHosts(f"The run in {past.folder} cannot go on. {self.lack}")
        return job, past

    def with_compute(self, job: Job, **changes: Any) -> Job:
        """The same job, with other values for `COMPUTE_FIELDS`."""
        encoder = dataclasses.replace(job.source.config, **changes)
        source = dataclasses.replace(job.source, config=encoder)
        return dataclasses.replace(job, source=source, task=self._task(job.config, source))

    def locate(self) -> None:
        """It comes before `open`."""
        is_built_in = not self.draft.code.build  # The rows of any other task cannot be made up.
        is_fine_tuning = TASK_KINDS[self.config.task].fine_tunes and self.config.mode == "train"
        if is_built_in and is_fine_tuning and not finetuning.names_files(self.config):
            self.lack = "No files are named, as by data.train or data.dir."
            return
        is_named = bool(self.config.data.dir)
        with hosts.first_then_others():
            try:
                resolve.locate(self.draft, self.workdir, {})
            except NoRecords as error:
                if not is_built_in:
                    raise
                self.lack, self.is_misnamed = str(error), is_named
        is_nowhere = hosts.everywhere(bool(self.lack))
        with hosts.together():
            if self.lack and not is_nowhere:
                raise UserError(f"Other hosts see the records. {self.lack}")

    def _vocabulary(self, config: ConfigDict, _: epath.Path) -> Tokenizer | None:
        if self.lack:
            return stand_in_tokenizer(config)
        learns = config.data.get("vocab_size") and not pretrain_records.existing_folders(config)
        if learns and hosts.by_first(lambda: self._size() > _MOST_BYTES_TO_PREPARE):
            return stand_in_tokenizer(config)
        return TASK_KINDS[config.task].learn_vocabulary(config, self.scratch)

    def _build(self, config: ConfigDict, source: Source, _: epath.Path) -> Task:
        if not (TASK_KINDS[config.task].fine_tunes or self.lack or self.draft.code.build):
            if found := hosts.by_first(lambda: self._find_records(config, source)):
                self.records = Records.from_json(found)
            else:
                self.lack = "There is more data than it has time to prepare or to count."
        return self._task(config, source)

    def _find_records(self, config: ConfigDict, source: Source) -> dict[str, Any] | None:
        """None if making them, or counting those that have no manifest, would take too long."""
        if raw_text.names_text(config):
            with contextlib.suppress(NoRecords):
                return pretrain.find_records(config, source, self.workdir, make=False).to_json()
            is_quick = self._size() <= _MOST_BYTES_TO_PREPARE
        else:
            counts = [self.workdir / f"{split}_record_counts.json" for split in ("train", "dev")]
            for file in (counts := [file for file in counts if file.exists()]):
                file.copy(self.scratch / file.name)
            has_manifest = pretrain_records.existing_folders(config) and not config.data.train
            is_quick = bool(has_manifest or counts) or self._size() <= _MOST_BYTES_TO_COUNT
        return pretrain.find_records(config, source, self.scratch).to_json() if is_quick else None

    def _size(self) -> float:
        """Of the training files, in bytes."""
        files = self.config.data.train or self.config.data.dir
        if files.startswith(("tfds:", "hf://")):
            return math.inf
        return sum(file.stat().length for file in paths.find_files(files))

    def _task(self, config: ConfigDict, source: Source) -> Task:
        if self.lack:
            return _on_made_up_rows(config, source)
        if self.records:
            return pretrain.on_records(config, source, self.records)
        return builder_of(self.draft)(config, source, self.scratch)


def _on_made_up_rows(config: ConfigDict, source: Source) -> Task:
    task, blanks = outline(config, source, jax.device_count())
    made_up = [_filled(blank, source.tokenizer) for blank in blanks]

    def batches(start: int) -> Iterator[Arrays]:
        for steps, batch in zip(task.phases(), made_up, strict=True):
            yield from itertools.repeat(batch, steps.stop - max(start, steps.start))

    task = dataclasses.replace(task, evaluations={}, epoch_steps=0, best_by="")
    return dataclasses.replace(task, batches=batches, largest_batches=lambda: made_up)


def _filled(blank: Arrays, tokenizer: Tokenizer) -> Arrays:
    """Random tokens. A row for pre-training is one example, with a [MASK] in every slot."""
    rng, (rows, length) = np.random.default_rng(0), blank["token_ids"].shape
    tokens = rng.integers(len(tokenizer), size=(rows, length), dtype=np.int32)
    if "mlm_places" not in blank:
        return blank | {"token_ids": tokens}
    slots, segments = blank["nsp_labels"].shape[1], np.ones_like(tokens)
    places = np.linspace(1, length - 2, blank["mlm_places"].shape[1]).astype(np.int32)
    labels, tokens[:, places] = tokens[:, places], tokenizer.mask_id
    return {
        **blank,
        **segment_layout(segments, slots),
        "token_ids": tokens,
        "segment_ids": segments,
        "mlm_places": np.tile(places, (rows, 1)),
        "mlm_labels": labels,
        "mlm_weights": np.ones_like(blank["mlm_weights"]),
    }
