"""The learning rates of a sweep that names none."""

import dataclasses
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft, flatten
from bert_jax.config.tasks import as_it_ran
from bert_jax.planning.outline import stand_in_tokenizer
from bert_jax.runner import defaults
from bert_jax.runtime import process
from bert_jax.storage import workdir
from bert_jax.storage.source import Source
from bert_jax.sweeps import grid
from bert_jax.tasks.registry import TASK_KINDS

PAPER = (5e-5, 4e-5, 3e-5, 2e-5)

_FACTORS = (1, 0.5, 2)
_FILE = "rates.json"
# Their defaults were others in the workdirs that do not record which keys were given.
_CHANGED_DEFAULTS = (
    *("train.epochs", "train.calibrate", "model.dropout", "objective.loss"),
    *("data.max_length", "data.context", "data.dev_share", "data.keep_together"),
    "checkpoint.keep_best",
)


@dataclasses.dataclass(frozen=True)
class Rates:
    # Those of --rates, if any.
    given: Sequence[float] | None
    init: str
    # The arguments of the pre-training that makes `init`, which a dry run has not done.
    pretraining: Sequence[str]
    output: epath.Path
    may_write: bool

    def of(self, task: Draft) -> tuple[Sequence[float], list[str]]:
        """The rates, and the flags that go with them."""
        rates, flags = (self.given, []) if self.given else self._chosen(task)
        return rates, [*flags, *self._as_older_trials(task)]

    def _as_older_trials(self, task: Draft) -> list[str]:
        """So that the trials which are still to begin can be ranked with those."""
        for file in paths.matching(self.output / grid.folder_of(task), f"*/{workdir.CONFIG_FILE}"):
            if (run := workdir.read_description(file.parent)) and not run.given:
                stored = as_it_ran(task.task, flatten(run.config))
                unset = filter(task.is_unset, _CHANGED_DEFAULTS)
                return [f"--config.{k}={stored[k]}" for k in unset if stored[k] is not None]
        return []

    def _chosen(self, task: Draft) -> tuple[Sequence[float], list[str]]:
        """They are stored, so that a sweep goes on with them whatever the rules say by then."""
        folder = self.output / grid.folder_of(task)
        has_begun = paths.matching(folder, f"*/{workdir.CONFIG_FILE}")
        if (file := folder / _FILE).exists() and has_begun:
            stored = paths.read_json(file)
        else:
            stored = {"rates": PAPER, "head_factor": 1}
            source = None if self._began_with_papers() else self._source(task)
            if source and (rate := defaults.chosen_rate(task, source)):
                rates = [float(f"{rate * factor:.2g}") for factor in _FACTORS]
                stored = {"rates": rates, "head_factor": defaults.head_factor(task, source)}
            if self.may_write:
                folder.mkdir(parents=True, exist_ok=True)
                paths.write_json(file, stored)
        if stored["head_factor"] == 1 or not task.is_unset("optimizer.head_factor"):
            return stored["rates"], []
        return stored["rates"], [f"--config.optimizer.head_factor={stored['head_factor']:g}"]

    def _began_with_papers(self) -> bool:
        """As every sweep did before workdirs recorded which keys were given."""
        trials = (x for rate in PAPER for x in paths.matching(self.output, f"*/lr{rate:g}_*"))
        return any(run and not run.given for run in map(workdir.read_description, trials))

    def _source(self, task: Draft) -> Source:
        if self.pretraining:
            start = Draft(grid.config_of(self.pretraining))
        else:
            start = Draft(ConfigDict(task.locked().to_dict() | {"init": self.init}))
        with process.quiet_logger("bert_jax"):
            return TASK_KINDS[start.task].open_model(start, stand_in_tokenizer(start.locked()))
