"""Runs a config: finds its model and data, and then trains or evaluates."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths, tasks
from bert_jax.config import checked, flatten, get_config, override
from bert_jax.errors import Diverged, UserError
from bert_jax.readers.memory import write_examples
from bert_jax.runner import resume, settings
from bert_jax.runner.compilation import DoesNotFit, enough_memory
from bert_jax.runner.inherit import inherit_data, settle_data
from bert_jax.runner.job import Job
from bert_jax.runner.start import initial_source, starting_params, with_run_settings
from bert_jax.runner.train import Past, after_divergence, find_past, starting_state, train
from bert_jax.runtime import devices, hosts, process
from bert_jax.storage import workdir
from bert_jax.storage.huggingface_config import their_config
from bert_jax.storage.locations import settled
from bert_jax.storage.lookup import open_source, training_data
from bert_jax.storage.source import Source
from bert_jax.tasks import adapt
from bert_jax.text.tokenizer import Tokenizer
from bert_jax.training.evaluation import make_eval_step, make_evaluator
from bert_jax.training.optimizer import MakeOptimizer
from bert_jax.training.task import Results, Task

Builder = Callable[[ConfigDict, Source, epath.Path], Task]
Outcome = TypeVar("Outcome")

_log = logging.getLogger(__name__)


def default_workdir(config: ConfigDict) -> epath.Path:
    """`runs/NAME`. Evaluating some other model gets a folder of its own."""
    apart = config.mode != "train" and config.init
    return paths.root() / "runs" / (f"{config.name}_{config.mode}" if apart else config.name)


def run(
    config: ConfigDict | str,
    workdir_path: paths.PathLike | None = None,
    examples: Mapping[str, Any] | None = None,
    build: Builder | None = None,
    optimizer: MakeOptimizer | None = None,
    arguments: Sequence[str] | None = None,
) -> Results:
    """See `bert_jax.run`. `arguments` are those of `main`, for a message that repeats them."""
    config = checked(get_config(config) if isinstance(config, str) else config)
    folder = checked_workdir(config, workdir_path, custom_optimizer=optimizer is not None)
    process.tune(join_hosts=hosts.start)
    mesh = devices.make_mesh(config.mesh.fsdp)
    with hosts.first_then_others():
        resolve(config, folder, examples or {})

    def attempt(config: ConfigDict) -> Results:
        try:
            with enough_memory(config):
                return _in_workdir(config, folder, mesh, build, optimizer)
        except Diverged as error:
            raise after_divergence(error, config, folder, arguments) from None

    with hosts.claim(folder):
        return scanned_if_need_be(attempt, config)


def checked_workdir(
    config: ConfigDict, path: paths.PathLike | None, custom_optimizer: bool
) -> epath.Path:
    """The run's folder, after the refusals that need no device and no file."""
    folder = paths.absolute(path) if path else default_workdir(config)
    workdir.check_path(folder)
    settings.check_optimizer(config, custom_optimizer)
    resume.check_new_workdir(folder, config)
    return folder


def scanned_if_need_be(attempt: Callable[[ConfigDict], Outcome], config: ConfigDict) -> Outcome:
    """Where unrolled layers were our choice and do not fit, it tries again with scanned ones."""
    try:
        return attempt(config)
    except DoesNotFit as error:
        if not settings.may_need_scan(config):
            raise
        _log.warning("%s Going on with train.scan=true.", str(error).partition("\n")[0])
    gc.collect()  # The first attempt's state.
    return attempt(settings.with_scan(config))


def resolve(config: ConfigDict, folder: epath.Path, examples: Mapping[str, Any]) -> None:
    """Fills in the default data, and makes local paths absolute, in the run's own copy."""
    data = config.data
    for split, given in examples.items():
        if split not in data:
            raise UserError(f"{config.task} takes no {split} examples. Leave them out.")
        if not data.get("raw_text", True):
            raise UserError(
                "Texts in memory go with the adapt config. Use that, with vocab or init."
            )
        data[split] = str(write_examples(config.task, split, given, folder / "examples"))
    if config.mode != "train" and (earlier := workdir.read_description(folder)):
        inherit_data(config, training_data(folder, earlier))
    for key in *resume.ORIGINS, "resume_from":
        if name := flatten(config).get(key):
            override(config, key, settled(name))
    for key in ("dir", "train", "dev", "test", "label_names"):
        if data.get(key) and "," not in data[key] and not data[key].startswith("tfds:"):
            data[key] = str(paths.absolute(data[key]))
    if resolve_data := getattr(tasks.module_of(config.task), "resolve", None):
        resolve_data(config)


def open_job(
    config: ConfigDict,
    folder: epath.Path,
    mesh: Mesh,
    build: Builder | None,
    vocabulary: Callable[[ConfigDict, epath.Path], Tokenizer | None] = adapt.learnt_vocabulary,
) -> tuple[Job, Past | None]:
    """Finds the model, the data and the checkpoint to go on from.

    Only `build` and `vocabulary`, which gives a tokenizer if the config leads to none, may write.
    """
    earlier = resume.earlier_run(folder, config)
    past = find_past(folder, config, earlier)
    if past and settings.may_need_scan(config) and past.description.config["train"].get("scan"):
        config = settings.with_scan(config)  # It need not find out again that they do not fit.
    if past or earlier:
        source = open_source(f"{past.folder}@{past.checkpoint.step}" if past else folder)
    else:
        source = initial_source(config, vocabulary(config, folder))
    source = with_run_settings(source, config)
    settle_data(config, source)
    if config.checkpoint.export and config.mode == "train":
        their_config(source.config)  # It refuses an architecture that transformers lacks.
    task = (build or tasks.module_of(config.task).build)(config, source, folder)
    return Job(config, folder, mesh, source, task, earlier), past


def _in_workdir(
    config: ConfigDict,
    folder: epath.Path,
    mesh: Mesh,
    build: Builder | None,
    optimizer: MakeOptimizer | None,
) -> Results:
    job, past = open_job(config, folder, mesh, build)
    if config.mode != "train":
        return _evaluate(job)
    start = starting_state(job, past, optimizer)
    del past  # The checkpoint's arrays are on the devices now.
    return train(job, start)


def _evaluate(job: Job) -> Results:
    if job.earlier and job.config.mode == "eval":
        resume.check_same_dev_data(job.folder, job.earlier, job.task)
    params, file = starting_params(job.config, job.source, job.task, job.mesh), job.results_file
    before = paths.read_json(file) if job.earlier and file.exists() else {}
    hosts.wait("the others have read the workdir")
    if not job.earlier and hosts.is_first():
        job.describe()
    evaluate = make_evaluator(job.task, job.mesh, make_eval_step(job.task, job.mesh))
    results = before | evaluate(params, at_end=True)
    if hosts.is_first():
        job.write_results(results)
    return results
