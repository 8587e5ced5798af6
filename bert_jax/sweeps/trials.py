"""Reads finished runs from their workdirs, and scores them as the paper does."""

import collections
import dataclasses
import itertools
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
    # By dotted key, and under "code" the fingerprint of the user's own.
    config: dict[str, Any]
    # Empty until it has finished.
    results: dict[str, dict[str, float]]
    # The name of the score that it is ranked by.
    metric: str
    # As its workdir records them.
    fingerprint: str = ""
    dev_texts: str = ""
    # What tells its data from that of the task's other runs, if they have other data.
    data_name: str = ""
    # The keys that its user set. An older workdir does not say.
    given: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        return (self.folder / workdir.RESULTS_FILE).exists()

    @property
    def _is_multilingual(self) -> bool:
        return TASKS[self.config["task"]].multilingual

    @property
    def task(self) -> str:
        task, name = self.config["task"], self.config.get("data.name", "")
        name = "" if self._is_multilingual else name  # XQuAD's one version is SQuAD's.
        return " ".join(filter(None, [task * (task != "glue"), name, self.data_name]))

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
    return Trial(
        folder,
        config | {"code": description.code},
        results,
        workdir.main_score(description, dev),
        description.data_fingerprint,
        description.dev_texts,
        given=tuple(description.given),
    )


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


def by_data(trials: Sequence[Trial]) -> list[Trial]:
    """The same runs. Where a task's were scored on different data, each gets its data's name."""
    named = []
    for task in dict.fromkeys(trial.task for trial in trials):
        own = [trial for trial in trials if trial.task == task]
        has_texts = all(trial.dev_texts for trial in own)
        keys = [(x.dev_texts if has_texts else _dev_files(x), x.metric) for x in own]
        # The fingerprint has the labels too, but it compares only runs that read the data alike.
        seen = collections.defaultdict(set)
        for key, trial in zip(keys, own, strict=True):
            seen[key, _reading(trial)].add(_dev_fingerprint(trial))
        changed = {key for (key, _), fingerprints in seen.items() if len(fingerprints) > 1}
        names: dict[Any, str] = {}
        data = [
            (key, _dev_fingerprint(x) * (key in changed)) for key, x in zip(keys, own, strict=True)
        ]
        for its_data, trial in zip(data, own, strict=True):
            file = _dev_files(trial).rpartition("/")[2]
            numbered = itertools.chain([file], (f"{file} #{n}" for n in itertools.count(2)))
            names.setdefault(
                its_data, next(name for name in numbered if name not in names.values())
            )
        for its_data, trial in zip(data, own, strict=True):
            name = f"({names[its_data]})" if len(names) > 1 else ""
            named.append(dataclasses.replace(trial, data_name=name))
    return named


def _dev_files(trial: Trial) -> str:
    return next(filter(None, map(trial.config.get, ("data.dev", "data.train", "data.dir"))), "")


def _dev_fingerprint(trial: Trial) -> str:
    """Fine-tuning's first word is that of the training data."""
    words = trial.fingerprint.split()
    return " ".join(words[trial.config["mode"] == "train" and len(words) > 1 :])


def _reading(trial: Trial) -> str:
    """All that makes examples of the same rows differ."""
    files = "data.dir", "data.train", "data.dev", "data.test"
    keys = "init", "vocab", "lowercase", "mode", "data.", "model.", "objective.", "custom."
    return json.dumps(
        {k: v for k, v in trial.config.items() if k.startswith(keys) and k not in files}
    )
