"""Reads finished runs from their workdirs, and scores them as the paper does."""

import dataclasses
import json
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from bert_jax import paths
from bert_jax.config import flatten
from bert_jax.config.tasks import TASKS, as_it_ran
from bert_jax.errors import UserError
from bert_jax.storage import workdir
from bert_jax.training.task import merit

_DEEPEST = 4


@dataclasses.dataclass(frozen=True)
class Trial:
    folder: epath.Path
    # By dotted key.
    config: dict[str, Any]
    # Empty until it has finished.
    results: dict[str, dict[str, float]]
    # The name of the score that it is ranked by.
    metric: str

    @property
    def finished(self) -> bool:
        return (self.folder / workdir.RESULTS_FILE).exists()

    @property
    def _is_multilingual(self) -> bool:
        return TASKS[self.config["task"]].multilingual

    @property
    def task(self) -> str:
        name = self.config.get("data.name", "")
        if self._is_multilingual:  # XQuAD's one version is SQuAD's.
            return self.config["task"]
        return name if self.config["task"] == "glue" else f"{self.config['task']} {name}".strip()

    @property
    def splits(self) -> list[str]:
        """Its columns of the paper's table, of which MNLI has two; or one for each language."""
        if self._is_multilingual:
            names = [name for name in self.results if name.startswith("dev")]
            return [name for name in names if not name.endswith(("_last", "_at_start"))]
        return [x for x in ("dev", "dev_mismatched") if self.metric in self.results.get(x, ())]

    @property
    def scores(self) -> list[float]:
        return [self.results[name][self.metric] for name in self.splits]

    @property
    def score(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def merit(self) -> float:
        return merit(self.metric, self.score)

    def log(self) -> list[dict[str, float]]:
        file = self.folder / workdir.METRICS_FILE
        return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []


def read_trial(folder: epath.Path) -> Trial | None:
    if (description := workdir.read_description(folder)) is None:
        return None
    file = folder / workdir.RESULTS_FILE
    config = as_it_ran(description.config["task"], flatten(description.config))
    results = paths.read_json(file) if file.exists() else {}
    dev: dict[str, float] = next(
        (scores for name, scores in results.items() if name.startswith("dev")), {}
    )
    return Trial(folder, config, results, workdir.main_score(description, dev))


def find_trials(places: Sequence[paths.PathLike]) -> list[Trial]:
    """The runs in workdirs, or in folders of them."""

    def below(folder: epath.Path, depth: int) -> Iterator[Trial]:
        if trial := read_trial(folder):
            yield trial
        elif depth < _DEEPEST:
            for child in sorted(child for child in folder.iterdir() if child.is_dir()):
                yield from below(child, depth + 1)

    trials: dict[str, Trial] = {}
    for folder in map(paths.absolute, places):
        if not (found := list(below(folder, 0)) if folder.is_dir() else []):
            raise UserError(f"{folder} holds no run. Name a workdir, or a folder of them.")
        trials |= {str(trial.folder): trial for trial in found}
    return list(trials.values())
