"""Runs a config: finds its model and data, resumes or starts, trains or evaluates."""

import dataclasses
import gc
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import checked, get_config
from bert_jax.corpus.embedded import RECIPE, embedded_records
from bert_jax.errors import UserError
from bert_jax.readers.memory import write_examples
from bert_jax.tasks import finetuning, records
from bert_jax.tasks.kinds import BUILDERS
from bert_jax.training import checkpoints, devices, hosts, loop, workdir
from bert_jax.training.evaluation import make_evaluator
from bert_jax.training.progress import log_results
from bert_jax.training.step import State, abstract_params, initial_params, initial_state
from bert_jax.training.task import Results, Task
from bert_jax.weights.initial import (
    initial_source,
    starting_params,
    with_run_settings,
)
from bert_jax.weights.locations import open_tokenizer, settled
from bert_jax.weights.lookup import open_source
from bert_jax.weights.source import Source

Builder = Callable[[ConfigDict, Source, epath.Path], Task]

_START_FILE = "results_at_start.json"

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Run:
    config: ConfigDict
    folder: epath.Path
    mesh: Mesh
    source: Source
    task: Task
    # The run that the folder holds, if this one continues it.
    earlier: workdir.Description | None


def default_workdir(config: ConfigDict) -> epath.Path:
    """`runs/NAME`. Evaluating some other model gets a folder of its own."""
    apart = config.mode != "train" and config.init
    return paths.root() / "runs" / (f"{config.name}_{config.mode}" if apart else config.name)


def run(
    config: ConfigDict | str,
    workdir_path: paths.PathLike | None = None,
    examples: Mapping[str, Any] | None = None,
    build: Builder | None = None,
) -> Results:
    """See `bert_jax.run`."""
    config = checked(get_config(config) if isinstance(config, str) else config)
    folder = paths.absolute(workdir_path) if workdir_path else default_workdir(config)
    devices.set_up(join_hosts=True)
    mesh = devices.make_mesh(config.mesh.fsdp)
    with hosts.first_then_others("data"):
        for split, given in (examples or {}).items():
            _take_examples(config, split, given, folder)
        workdir.inherit_data(folder, config)
        _resolve_locations(config)
    with hosts.claim(folder):
        try:
            return _in_workdir(config, folder, mesh, build)
        except loop.OutOfMemory as error:
            # Every host fails to compile alike. Memory may run out on one alone, which must end.
            together = jax.process_count() == 1 or "compile" in str(error).lower()
            if not (together and devices.may_need_scan(config)):
                raise
        gc.collect()  # The first attempt's state.
        _log.warning("The unrolled layers do not fit in memory. Going on with train.scan=true.")
        config.train.scan = True
        return _in_workdir(config, folder, mesh, build)


def _in_workdir(
    config: ConfigDict, folder: epath.Path, mesh: Mesh, build: Builder | None
) -> Results:
    earlier = workdir.earlier_run(folder, config)
    if earlier and devices.may_need_scan(config) and earlier.config["train"].get("scan"):
        config.train.scan = True  # It need not find out again that the layers do not fit.
    state, name = None, str(folder)
    if earlier and config.mode == "train":
        state = checkpoints.newest_whole_state(folder / workdir.CHECKPOINTS, mesh)
        name = f"{folder}@{int(state.step)}"
    source = with_run_settings(open_source(name) if earlier else initial_source(config), config)
    finetuning.check_length(config, source)
    task = (build or BUILDERS[config.task])(config, source, folder)
    this = _Run(config, folder, mesh, source, task, earlier)
    results = _train(this, state) if config.mode == "train" else _evaluate(this)
    if hosts.is_first():
        paths.write_json(folder / workdir.RESULTS_FILE, results)
    return results


def _take_examples(config: ConfigDict, split: str, examples: Any, folder: epath.Path) -> None:
    if split not in config.data:
        raise UserError(f"{config.task} takes no {split} examples. Leave them out.")
    config.data[split] = str(write_examples(config.task, split, examples, folder / "examples"))
    if config.task == "pretrain" and not config.data.raw_text:
        raise UserError("Texts in memory go with the adapt config. Use that, with vocab or init.")


def _resolve_locations(config: ConfigDict) -> None:
    """Fills in the default data, and makes local paths absolute."""
    config.init, config.vocab = settled(config.init), settled(config.vocab)
    if config.task == "pretrain":
        config.objective.teacher = settled(config.objective.teacher)
    data = config.data
    if config.task == "pretrain" and not (data.dir or data.train or data.dev):
        if data.embedded:
            named = records.named_vocabulary(config)
            tokenizer = open_tokenizer(named, config.lowercase) if named else None
            data.dir = str(embedded_records(tokenizer, records.with_wanted_pairs(config, RECIPE)))
        elif data.raw_text:
            raise UserError("There is no text. Name files or a folder with --config.data.train.")
        else:
            data.dir = str(records.default_folder())
    for key in ("dir", "train", "dev", "test"):
        if data.get(key) and "," not in data[key] and not data[key].startswith("tfds:"):
            data[key] = str(paths.absolute(data[key]))
    if config.task == "pretrain" and not data.raw_text:
        records.require(config)


def _train(run: _Run, resumed: State | None) -> Results:
    config, folder, task = run.config, run.folder, run.task
    if resumed:
        state = _checked(run, resumed)
    else:
        state = initial_state(starting_params(config, run.source, task, run.mesh), run.mesh)
    hosts.wait("the others have read the workdir")
    if hosts.is_first():
        workdir.describe(folder, config, run.source.config, run.source.tokenizer, task)
        (folder / workdir.RESULTS_FILE).unlink(missing_ok=True)  # It marks a finished run.
        checkpoints.set_aside_after(folder / workdir.CHECKPOINTS, int(state.step))
    hosts.wait("the workdir is ready")
    count = sum(leaf.size for leaf in jax.tree.leaves(state.params))
    _log.info(
        f"Training {count:,} parameters for {task.steps:,} steps on {run.mesh.size} x "
        f"{jax.devices()[0].device_kind} in {run.source.config.dtype}. Workdir: {folder}"
    )

    evaluate = make_evaluator(task, run.mesh)
    if not resumed:
        before = evaluate(state.params) if config.eval.at_start else {}
        log_results(0, before)
        if hosts.is_first():
            (folder / _START_FILE).unlink(missing_ok=True)
            if before:
                paths.write_json(
                    folder / _START_FILE, {f"{k}_at_start": v for k, v in before.items()}
                )
    results = loop.train(task, state, config, run.mesh, folder, evaluate)
    hosts.wait("the last checkpoint is whole")

    # The results and the prediction files are those of the checkpoint that `init` would take.
    chosen = checkpoints.default_step(folder / workdir.CHECKPOINTS)
    if chosen != task.steps:
        _log.info("The best checkpoint is that of step %d.", chosen)
        best = checkpoints.load_params(folder / workdir.CHECKPOINTS, chosen)
        last = {f"{split}_last": scores for split, scores in results.items()}
        results = evaluate(initial_params(task, best, [], config.seed, run.mesh)) | last
    return results | (
        paths.read_json(folder / _START_FILE) if (folder / _START_FILE).exists() else {}
    )


def _checked(run: _Run, state: State) -> State:
    assert run.earlier
    workdir.check_same_data(run.folder, run.earlier, run.config, run.task)
    shapes = (jax.tree.map(np.shape, tree) for tree in (state.params, abstract_params(run.task)))
    if next(shapes) != next(shapes):
        raise UserError(f"{run.folder} holds the weights of another model. Name another workdir.")
    step = int(state.step)
    if step > run.task.steps:
        raise UserError(
            f"{run.folder} is at step {step}, past the {run.task.steps} that train.steps or "
            "train.epochs asks for. Raise that, or name another --workdir."
        )
    _log.info("Resuming at step %d of %d.", step, run.task.steps)
    return state


def _evaluate(run: _Run) -> Results:
    params, kept = starting_params(run.config, run.source, run.task, run.mesh), {}
    hosts.wait("the others have read the workdir")
    if not run.earlier and hosts.is_first():
        workdir.describe(run.folder, run.config, run.source.config, run.source.tokenizer, run.task)
    if run.earlier and (run.folder / workdir.RESULTS_FILE).exists():
        kept = paths.read_json(run.folder / workdir.RESULTS_FILE)
    return kept | make_evaluator(run.task, run.mesh)(params)
