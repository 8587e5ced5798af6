"""Runs a grid of trials, each in a process of its own, so that one's failure ends no other."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.checking.preview import check_same_data
from bert_jax.config import Draft, checked, flatten, get_config, with_flags
from bert_jax.config.tasks import as_it_ran, incidental_keys
from bert_jax.errors import UserError
from bert_jax.runner import resume
from bert_jax.storage import checkpoints, workdir
from bert_jax.sweeps.axes import Axes, name_part, points
from bert_jax.sweeps.processes import LOG_FILE, Processes
from bert_jax.sweeps.trials import read_trial
from bert_jax.tasks import glue
from bert_jax.tasks.common import finetuning

FORMAT_VERSION = 1

_SETTINGS_FILE = "sweep.json"
_SWEPT = ("optimizer.learning_rate", "train.batch_size", "seed")

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Grid:
    # GLUE's tasks by name, or any config.
    tasks: Sequence[str]
    # The learning rates for a task's config, and any flags that go with them.
    rates: Callable[[Draft], tuple[Sequence[float], Sequence[str]]]
    batch_sizes: Sequence[int]
    seeds: Sequence[int]
    # --config.KEY=VALUE flags for every trial.
    flags: Sequence[str]
    # If there are any, these take the place of the rates and the batch sizes.
    axes: Axes | None = None

    def trials(self) -> dict[str, list[str]]:
        """The arguments of `main` by folder name. Seeds come last, so that results come early."""
        found = {}
        for seed, task in itertools.product(self.seeds, self.tasks):
            spec = spec_of(task)
            draft = Draft(with_flags(get_config(spec), self.flags))
            own = self._usual(draft) if self.axes is None else self._on_axes(spec, self.axes)
            for name, more in own.items():
                flags = [*self.flags, *more, f"--config.seed={seed}"]
                checked(with_flags(get_config(spec), flags))
                found[f"{folder_of(draft)}/{name}seed{seed}"] = [f"--config={spec}", *flags]
        return found

    def _usual(self, draft: Draft) -> dict[str, list[str]]:
        """The flags of each setting, by the start of its folder's name."""
        rates, with_rates = self.rates(draft)
        return {
            f"lr{rate:g}_batch{size}_": [
                *with_rates,
                f"--config.optimizer.learning_rate={rate}",
                f"--config.train.batch_size={size}",
            ]
            for rate, size in itertools.product(rates, self.batch_sizes)
        }

    def _on_axes(self, spec: str, axes: Axes) -> dict[str, list[str]]:
        found = {}
        for point in points(axes):
            flags = [f"--config.{key}={value}" for key, value in point.items()]
            values = flatten(with_flags(get_config(spec), flags))
            found["".join(f"{name_part(key, values[key])}_" for key in point)] = flags
        return found

    def check(self, with_data: bool) -> None:
        """Finds what it can of the mistakes that would fail every trial of a task."""
        by_task = {name.partition("/")[0]: own for name, own in self.trials().items()}
        for task, arguments in by_task.items():
            check_trial(task, arguments, with_data)


def is_flagged(key: str, flags: Sequence[str]) -> bool:
    return any(flag.partition("=")[0] == f"--config.{key}" for flag in flags)


def folder_of(draft: Draft) -> str:
    return draft["name"].removeprefix("glue_")


def spec_of(task: str) -> str:
    return f"glue:{task.lower()}" if task.lower() in glue.TASKS else task


def check_trial(task: str, arguments: Sequence[str], with_data: bool) -> None:
    config = checked(config_of(arguments))
    if config.mode != "train":
        raise UserError(f"{task} has mode={config.mode}. Give --tasks that train.")
    if with_data and config.data.dir and not paths.listed(config.data.dir)[0].exists():
        raise UserError(f"There is no {config.data.dir}. Name the tasks' folder as --data.")
    if with_data and config.task == "glue" and finetuning.names_files(config):
        glue.read_splits(config)


def config_of(arguments: Sequence[str]) -> ConfigDict:
    return with_flags(get_config(arguments[0].partition("=")[2]), arguments[1:])


def sweep(
    grid: Grid,
    output: epath.Path,
    keep: str,
    shard: int = 0,
    shards: int = 1,
    chips: Sequence[Mapping[str, str]] = (),
) -> list[str]:
    """Runs every `shards`-th trial that has no results yet. Gives those that failed."""
    trials = list(grid.trials().items())[shard::shards]
    if grid.axes is None:  # The trials of earlier commands, at other rates, count too.
        for task, arguments in {name.partition("/")[0]: own for name, own in trials}.items():
            check_data(dict.fromkeys(paths.matching(output / task, "lr*"), arguments), _SWEPT)
    else:
        check_data({output / name: arguments for name, arguments in trials})
    return run([{name: arguments} for name, arguments in trials], output, keep, chips)


def run(
    chains: Sequence[Mapping[str, Sequence[str]]],
    output: epath.Path,
    keep: str,
    chips: Sequence[Mapping[str, str]] = (),
) -> list[str]:
    """A chain has arguments by folder name, for runs that need the one before. Gives the failed.

    With `chips`, from `chip_environments`, each chip takes the next chain when it is free.
    """
    numbers = {name: i for i, name in enumerate(itertools.chain(*chains), 1)}
    left, processes, failed = list(chains), Processes(), set()
    waiting = iter(left)  # Shared by the threads.

    def follow(chain: Mapping[str, Sequence[str]], chip: Mapping[str, str]) -> None:
        for name, arguments in chain.items():
            title = f"[{numbers[name]}/{len(numbers)}] {name}"
            if not _finish(processes, output / name, arguments, keep, title, chip):
                failed.add(name)
                return
            try:
                _tidy(output / name)
            except Exception as clash:  # Another chip or host may be removing the same files.
                _log.warning("%s was not tidied: %s", name, clash)

    def work(chip: Mapping[str, str]) -> None:
        try:
            for chain in waiting:
                follow(chain, chip)
        finally:
            left.clear()  # After an error, the other chips too take no more.

    with processes.passing_signals(), futures.ThreadPoolExecutor(len(chips) or 1) as pool:
        list(pool.map(work, chips) if chips else map(work, [{}]))
    return [name for name in numbers if name in failed]


def finish(folder: epath.Path, arguments: Sequence[str], keep: str, title: str) -> bool:
    """Runs or resumes one training on all chips, unless it is done. Gives whether it succeeded."""
    check_data({folder: arguments})
    with (processes := Processes()).passing_signals():
        return _finish(processes, folder, arguments, keep, title, {})


def _finish(
    processes: Processes,
    folder: epath.Path,
    arguments: Sequence[str],
    keep: str,
    title: str,
    chip: Mapping[str, str],
) -> bool:
    _note_settings(folder, arguments, keep)
    if (folder / workdir.RESULTS_FILE).exists():
        _log.info("%s: done before", title)
    elif error := processes.run(folder, arguments, title, chip):
        _log.warning("%s failed: %s (see %s)", title, error, folder / LOG_FILE)
        return False
    return True


def check_data(trials: Mapping[epath.Path, Sequence[str]], swept: Sequence[str] = ()) -> None:
    """Refuses to go on if the data has changed since one of a task's trials finished.

    Of the trials on the same data, at least the best has kept its weights, and so can be opened.
    """
    checked_data = set()
    for folder, arguments in trials.items():
        trial = read_trial(folder) if (folder / _SETTINGS_FILE).exists() else None
        is_new = trial and trial.finished and trial.fingerprint not in checked_data
        if trial and is_new and checkpoints.saved_steps(folder / workdir.CHECKPOINTS):
            checked_data.add(trial.fingerprint)
            flags = [f"--config.{key}={trial.config[key]}" for key in swept]
            check_same_data(Draft(config_of([*arguments, *flags])), folder)


def _note_settings(folder: epath.Path, arguments: Sequence[str], keep: str) -> None:
    """A finished trial of another sweep must not pass for one of this."""
    draft, file = Draft(config_of(arguments)), folder / _SETTINGS_FILE
    if not (file.exists() and (folder / workdir.RESULTS_FILE).exists()):
        folder.mkdir(parents=True, exist_ok=True)
        config = flatten(draft.locked())
        paths.write_json(file, {"format_version": FORMAT_VERSION, "keep": keep, "config": config})
        return
    stored = paths.read_json(file)
    paths.check_format(file, stored.get("format_version"), FORMAT_VERSION)
    earlier, config = workdir.read_description(folder), flatten(draft.locked())
    # What neither sweep set may have another default by now.
    named = {key for key, value in flatten(config_of(arguments)).items() if value is not None}
    compared = named.intersection(draft.given).union(earlier.given if earlier else ())
    compared -= incidental_keys(draft.task)
    for key, before in (dict.fromkeys(config) | as_it_ran(draft.task, stored["config"])).items():
        if before is None and earlier:  # It was left to the run.
            before = flatten(earlier.config).get(key)
        if key in compared and config.get(key) != before:
            raise UserError(
                f"{folder} is from another sweep: {key} was {before!r}, is now "
                f"{config.get(key)!r}. Name another --output."
            )
    if earlier:
        resume.check_origins(folder, earlier, draft.locked())


def _tidy(folder: epath.Path) -> None:
    """Drops only what a finished trial of the same sweep has beaten, as each was told to keep."""
    own = paths.read_json(folder / _SETTINGS_FILE)
    if own["keep"] != "all":
        checkpoints.keep_only_weights(folder / workdir.CHECKPOINTS)
    rivals, mine = [], read_trial(folder)
    for file in paths.matching(folder.parent, f"*/{_SETTINGS_FILE}"):
        theirs, trial = paths.read_json(file), read_trial(file.parent)
        same = all(
            theirs["config"].get(k) == v for k, v in own["config"].items() if k not in _SWEPT
        )
        if same and trial and trial.splits and mine and trial.fingerprint == mine.fingerprint:
            rivals.append((trial, theirs["keep"]))
    for trial, keep in sorted(rivals, key=lambda rival: -rival[0].merit)[1:]:
        if keep == "best":
            (trial.folder / workdir.CHECKPOINTS).rmtree(missing_ok=True)
