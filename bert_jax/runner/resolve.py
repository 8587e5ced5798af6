"""The one step from what the user set to a job, whose config is whole and locked.

An unset key takes its value from the first of these that has one: the run that is continued, the
model, the data, the devices, and the key's default.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from jax.sharding import Mesh

from bert_jax import paths
from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.io.memory import write_examples
from bert_jax.runner import defaults, earlier_settings, fitting, resume
from bert_jax.runner.job import Job
from bert_jax.runner.start import with_run_settings
from bert_jax.runner.state import ResumePoint, find_resume_point
from bert_jax.runtime import process
from bert_jax.storage import workdir
from bert_jax.storage.huggingface_config import hf_config_of
from bert_jax.storage.locations import is_path, settled
from bert_jax.storage.lookup import open_source, training_data
from bert_jax.storage.source import check_blocks
from bert_jax.tasks.common.kind import Builder, LearnVocabulary
from bert_jax.tasks.common.starting_model import warn_of_unused
from bert_jax.tasks.registry import TASK_KINDS, builder_of

_log = logging.getLogger(__name__)


def locate(draft: Draft, folder: epath.Path, examples: Mapping[str, Any]) -> None:
    """Fills in the default data, and makes local paths absolute. It comes before `open_job`."""
    kind = TASK_KINDS[draft.task]
    for split, given in examples.items():
        if f"data.{split}" not in draft.keys:
            raise UserError(f"{draft.task} takes no {split} examples. Leave them out.")
        if not kind.in_memory:
            raise UserError(f"{draft.task} reads only its own files. For examples, use classify.")
        if draft["data.raw_text"] is False:
            raise UserError(
                "Texts in memory go with the adapt config. Use that, with vocab or init."
            )
        file = write_examples(kind.in_memory, split, given, folder / "examples")
        draft.given[f"data.{split}"] = str(file)
    if draft["mode"] != "train" and (earlier := workdir.read_description(folder)):
        earlier_settings.data_settings(draft, training_data(folder, earlier))
    for key in *resume.ORIGINS, "resume_from":
        if draft[key]:
            draft.change(key, settled(draft[key]))
    files = "dir", "train", "dev", "test", "unlabelled", "label_names"
    for key in (f"data.{name}" for name in files):
        if (name := draft[key]) and "," not in name and not name.startswith(("tfds:", "hf://")):
            draft.change(key, str(paths.absolute(name)))
    kind.locate(draft)


def open_job(
    draft: Draft,
    folder: epath.Path,
    mesh: Mesh,
    build: Builder | None = None,
    learn_vocabulary: LearnVocabulary | None = None,
    reads_checkpoint: bool = True,
) -> tuple[Job, ResumePoint | None]:
    """Finds the checkpoint to go on from, the model and the data, and chooses what is unset.

    `build` and `learn_vocabulary` take the place of the task's own, and nothing else here writes.
    The task is built again if the size of the data or of the memory changes a setting.
    """
    kind, build = TASK_KINDS[draft.task], build or builder_of(draft)
    earlier = resume.earlier_run(folder, draft)
    point = find_resume_point(folder, draft, earlier) if reads_checkpoint else None
    if point or earlier:
        model = open_source(f"{point.folder}@{point.checkpoint.step}" if point else folder)
    else:
        learnt = (learn_vocabulary or kind.learn_vocabulary)(draft.locked(), folder)
        with _same_revision(draft, folder):
            model = kind.open_model(draft, learnt)
        warn_of_unused(draft, model, learnt is not None)
    defaults.follow_model(draft, model)
    defaults.follow_texts(draft, model)

    def built() -> Job:
        config = draft.locked()
        source = with_run_settings(model, config)
        return Job(config, folder, mesh, source, build(config, source, folder), earlier)

    job = built()
    check_blocks(job.task.encoder, "The task's encoder")
    if draft["checkpoint.export"] and draft["mode"] == "train":
        hf_config_of(job.task.encoder)  # It refuses an architecture that transformers lacks.
    defaults.follow_head(draft, model, job.task)
    with process.quiet_logger("bert_jax"):  # The data has been described.
        if defaults.follow_size_of_data(draft, model, job.task):
            job = built()
        if fitting.fit_to_devices(draft, job):
            job = built()
            fitting.fit_to_devices(draft, job)
    choices = {"config": draft.locked(), "given": tuple(draft.given), "reasons": {**draft.reasons}}
    return dataclasses.replace(job, **choices, code=draft.code), point


@contextlib.contextmanager
def _same_revision(draft: Draft, folder: epath.Path) -> Iterator[None]:
    """A run that was stopped before its first checkpoint starts again from the same commit."""
    began, named = workdir.read_description(folder), draft["init"]
    if not (began and began.revision and began.config["init"] == named) or is_path(named):
        yield
        return
    draft.change("init", began.revision)
    try:
        yield
    finally:
        draft.change("init", named)


def log_choices(draft: Draft) -> None:
    if draft.reasons:
        _log.info("Unset keys:\n  %s", "\n  ".join(draft.lines(draft.reasons)))
