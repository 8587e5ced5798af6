"""Mean and spread over seeds for each setting: as a table, as CSV, and as learning curves."""

import collections
import csv
import dataclasses
import io
import json
import os
import re
import statistics
from collections.abc import Sequence
from typing import Any

from etils import epath

from bert_jax.config.tasks import incidental_keys
from bert_jax.console import aligned
from bert_jax.io.table_writers import without_formula
from bert_jax.sweeps.trials import Trial, by_data

# These are what a sweep picks from for each task. Any other key makes another model.
_TUNED = ("optimizer.learning_rate", "train.batch_size", "train.epochs", "train.steps", "data.")
# The paper leaves out WNLI.
_GLUE = ("cola", "mnli", "mrpc", "qnli", "qqp", "rte", "sst2", "stsb")


@dataclasses.dataclass(frozen=True)
class Setting:
    task: str
    # The keys in which the runs of some task differ.
    values: dict[str, Any]
    trials: list[Trial]

    @property
    def mean(self) -> float:
        return statistics.fmean(trial.score for trial in self.trials)

    @property
    def merit(self) -> float:
        return statistics.fmean(trial.merit for trial in self.trials)

    @property
    def label(self) -> str:
        return ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in self.values.items())

    def columns(self) -> dict[str, Any]:
        """The spread is the sample's standard deviation."""
        scores = [trial.score for trial in self.trials]
        return {
            "task": self.task,
            **self.values,
            "runs": len(scores),
            "metric": self.trials[0].metric,
            "mean": self.mean,
            "spread": statistics.stdev(scores) if len(scores) > 1 else None,
            "min": min(scores),
            "max": max(scores),
        }

    def all_means(self) -> dict[str, float]:
        found = collections.defaultdict(list)
        for trial in self.trials:
            for split, scores in trial.results.items():
                for name, value in scores.items():
                    found[f"{split}/{name}"].append(value)
        return {name: statistics.fmean(values) for name, values in found.items()}


def settings(trials: Sequence[Trial]) -> list[Setting]:
    seen, trials = collections.defaultdict(set), by_data(trials)
    for trial in trials:
        for key, value in trial.config.items():
            seen[trial.task, key].add(json.dumps(value))
            if key == "init":  # Two models are told apart even if they share no task.
                seen["", key].add(value)
    varying = {key for (_, key), found in seen.items() if len(found) > 1}
    incidental = {key for trial in trials for key in incidental_keys(trial.config["task"])}
    keys = sorted(varying - incidental - {"seed"})
    each = [{key: trial.config.get(key, "") for key in keys} for trial in trials]
    names = [json.dumps([trial.task, values]) for trial, values in zip(trials, each, strict=True)]
    # Runs with the same seed are not samples of a spread, so each gets a row.
    seeds = collections.Counter(zip(names, (trial.config["seed"] for trial in trials), strict=True))
    repeated = {name for (name, _), count in seeds.items() if count > 1}
    above = os.path.commonpath([str(trial.folder) for trial in trials]) if repeated else ""
    groups: dict[str, Setting] = {}
    for trial, values, name in zip(trials, each, names, strict=True):
        if repeated:
            values["run"] = os.path.relpath(trial.folder, above) if name in repeated else ""
        name = json.dumps([trial.task, values])
        groups.setdefault(name, Setting(trial.task, values, [])).trials.append(trial)
    return sorted(groups.values(), key=lambda setting: (setting.task, -setting.merit))


def table(found: Sequence[Setting]) -> str:
    def cell(name: str, value: Any) -> str:
        is_score = name in ("mean", "spread", "min", "max")
        return "-" if value is None else f"{value:.2f}" if is_score else str(value)

    rows = [[cell(*each) for each in setting.columns().items()] for setting in found]
    rows.insert(0, [name.rpartition(".")[2] for name in found[0].columns()])
    return "\n".join([*aligned(rows), *glue_averages(found), *by_model(found)])


def by_model(found: Sequence[Setting]) -> list[str]:
    """Where `init` varies: a row for each model, with its best setting for each task."""
    best: dict[str, dict[str, Setting]] = collections.defaultdict(dict)
    for setting in sorted(found, key=lambda setting: setting.merit):
        best[setting.values.get("init", "")][setting.task] = setting
    if len(best) < 2:
        return []

    def cell(setting: Setting | None) -> str:
        if setting is None:
            return "-"
        spread = setting.columns()["spread"]
        return f"{setting.mean:.2f}" + ("" if spread is None else f" ± {spread:.2f}")

    tasks = list(dict.fromkeys(setting.task for setting in found))
    # A sweep keeps each pre-training in NAME/pretrained, and an intermediate task beside it.
    rows = [
        [
            re.sub(r".*/([^/]+)/(?:pretrained$|(?=intermediate$))", r"\1 ", init).strip()
            or "random weights"
        ]
        + [cell(own.get(task)) for task in tasks]
        for init, own in sorted(best.items())
    ]
    return ["", *aligned([["model", *tasks], *rows])]


def glue_averages(found: Sequence[Setting]) -> list[str]:
    """Of each task's best setting, for each model. MNLI counts twice where it has both sets."""
    models: dict[str, dict[str, Setting]] = collections.defaultdict(dict)
    for setting in sorted(found, key=lambda setting: setting.merit):
        if setting.task in _GLUE:
            own = (f", {k} {v}" for k, v in setting.values.items() if not k.startswith(_TUNED))
            models["".join(own)][setting.task] = setting
    lines = []
    for model, best in models.items():
        columns = [setting.mean for setting in best.values() for _ in setting.trials[0].scores]
        lines.append(
            f"GLUE dev average{model}: {statistics.fmean(columns):.2f} (the best setting of "
            f"each of {len(best)} of the {len(_GLUE)} tasks)"
        )
    return lines


def as_csv(found: Sequence[Setting]) -> str:
    def cell(value: Any) -> Any:
        return without_formula(value) if isinstance(value, str) else value

    rows = [setting.columns() | setting.all_means() for setting in found]
    names = list(dict.fromkeys(name for row in rows for name in row))
    csv.writer(text := io.StringIO()).writerows(
        [names, *([cell(r.get(n)) for n in names] for r in rows)]
    )
    return text.getvalue()


def is_table(file: epath.Path) -> bool:
    """Whether the file is empty, or has the header that `as_csv` writes and no other column."""
    with file.open("rb") as stream:
        header = stream.read(2**24).partition(b"\r\n")[0].decode(errors="replace")
    settings, found, scores = header.partition(",runs,metric,mean,spread,min,max")
    ours = settings.startswith("task") and found
    return (
        not header or bool(ours) and all("/" in name for name in next(csv.reader([scores]), [])[1:])
    )


def figure(found: Sequence[Setting]) -> Any:
    """For each task, the training loss and the dev score. A setting's seeds share a colour."""
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(setting.task for setting in found))
    figure = Figure((11, 3.2 * len(tasks)), layout="constrained")
    labels = sorted({setting.label for setting in found})
    for task, (left, right) in zip(
        tasks, figure.subplots(len(tasks), 2, squeeze=False), strict=True
    ):
        for setting in (setting for setting in found if setting.task == task):
            metric, colour = setting.trials[0].metric, f"C{labels.index(setting.label) % 10}"
            for number, trial in enumerate(setting.trials):
                log, label = trial.log(), "" if number else setting.label.replace("$", r"\$")
                for axes, key, marker in (left, "loss", ""), (right, f"dev/{metric}", "o"):
                    steps, values = ([x[k] for x in log if key in x] for k in ("step", key))
                    axes.plot(steps, values, color=colour, marker=marker, label=label, alpha=0.8)
        left.set(title=f"{task}: training loss of one batch", xlabel="step")
        right.set(title=f"{task}: dev {metric}", xlabel="step")
        if any(labels):
            right.legend(fontsize="small")
    return figure
