"""The one step from what the user set to a job, whose config is whole and locked.

An unset key takes its value from the first of these that has one: the run that is continued, the
model, the data, the devices, and the key's default.
"""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths, tasks
from bert_jax.config import Draft
from bert_jax.errors import UserError
from bert_jax.readers.memory import write_examples
from bert_jax.runner import defaults, fitting, inherit, resume
from bert_jax.runner.job import Job
from bert_jax.runner.start import initial_source, warn_of_unused, with_run_settings
from bert_jax.runner.train import Past, find_past
from bert_jax.runtime import process
from bert_jax.storage import workdir
from bert_jax.storage.huggingface_config import their_config
from bert_jax.storage.locations import settled
from bert_jax.storage.lookup import open_source, training_data
from bert_jax.storage.source import Source
from bert_jax.tasks import adapt
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.training.task import Task

Builder = Callable[[ConfigDict, Source, epath.Path], Task]

_log = logging.getLogger(__name__)


def locate(draft: Draft, folder: epath.Path, examples: Mapping[str, Any]) -> None:
    """Fills in the default data, and makes local paths absolute. It comes before `open_job`."""
    for split, given in examples.items():
        if f"data.{split}" not in draft.keys:
            raise UserError(f"{draft.task} takes no {split} examples. Leave them out.")
        if draft["data.raw_text"] is False:
            raise UserError(
                "Texts in memory go with the adapt config. Use that, with vocab or init."
            )
        file = write_examples(draft.task, split, given, folder / "examples")
        draft.given[f"data.{split}"] = str(file)
    if draft["mode"] != "train" and (earlier := workdir.read_description(folder)):
        inherit.data_settings(draft, training_data(folder, earlier))
    for key in *resume.ORIGINS, "resume_from":
        if draft[key]:
            draft.change(key, settled(draft[key]))
    for key in "data.dir", "data.train", "data.dev", "data.test", "data.label_names":
        if (name := draft[key]) and "," not in name and not name.startswith("tfds:"):
            draft.change(key, str(paths.absolute(name)))
    if locate_data := getattr(tasks.module_of(draft.task), "locate", None):
        locate_data(draft)


def open_job(
    draft: Draft,
    folder: epath.Path,
    mesh: Mesh,
    build: Builder | None = None,
    vocabulary: Callable[[ConfigDict, epath.Path], Tokenizer | None] = adapt.learnt_vocabulary,
) -> tuple[Job, Past | None]:
    """Finds the checkpoint to go on from, the model and the data, and chooses what is unset.

    Only `build` and `vocabulary`, which gives a tokenizer if the config leads to none, may write.
    `build` is called again if the size of the data or of the memory changes a setting.
    """
    earlier = resume.earlier_run(folder, draft)
    past = find_past(folder, draft, earlier)
    if past or earlier:
        found = open_source(f"{past.folder}@{past.checkpoint.step}" if past else folder)
    else:
        defaults.choose_window(draft)
        learnt = vocabulary(draft.locked(), folder)
        found = initial_source(draft.locked(), learnt)
        warn_of_unused(draft, found, learnt is not None)
    defaults.follow_model(draft, found)
    defaults.follow_texts(draft, found)
    if draft["checkpoint.export"] and draft["mode"] == "train":
        their_config(found.config)  # It refuses an architecture that transformers lacks.

    def built() -> Job:
        config = draft.locked()
        source = with_run_settings(found, config)
        task = (build or tasks.module_of(config.task).build)(config, source, folder)
        return Job(config, folder, mesh, source, task, earlier)

    job = built()
    defaults.follow_head(draft, found, job.task)
    with process.quiet_logger("bert_jax"):  # The data has been described.
        if defaults.follow_size_of_data(draft, found, job.task):
            job = built()
        if fitting.fit_to_devices(draft, job):
            job = built()
            fitting.fit_to_devices(draft, job)
    choices = {"config": draft.locked(), "given": tuple(draft.given), "reasons": {**draft.reasons}}
    return dataclasses.replace(job, **choices), past


def log_choices(draft: Draft) -> None:
    if draft.reasons:
        _log.info("Unset keys:\n  %s", "\n  ".join(draft.lines(draft.reasons)))
