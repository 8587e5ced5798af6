"""Mean and spread over seeds for each setting: as a table, and as CSV."""

import collections
import csv
import dataclasses
import io
import json
import os
import re
import shutil
import statistics
import textwrap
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
    # Its runs' folder, as far as that differs from the others', and without the seed.
    name: str = ""

    @property
    def mean(self) -> float:
        return statistics.fmean(trial.score for trial in self.trials)

    @property
    def merit(self) -> float:
        return statistics.fmean(trial.merit for trial in self.trials)

    @property
    def label(self) -> str:
        return ", ".join(f"{key.rpartition('.')[2]} {value}" for key, value in self.values.items())

    def columns(self, by_name: bool = False) -> dict[str, Any]:
        """The spread is the sample's standard deviation."""
        scores = [trial.score for trial in self.trials]
        return {
            "task": self.task,
            **({"run": self.name} if by_name else self.values),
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
    keys = _telling(sorted(varying - incidental - {"seed"}), trials)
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
    return sorted(_named(list(groups.values())), key=lambda setting: (setting.task, -setting.merit))


def _telling(keys: list[str], trials: Sequence[Trial]) -> list[str]:
    """Without those that only follow from others, as the depth may from the width."""

    def kinds(keys: list[str]) -> int:
        return len({json.dumps([x.task, *map(x.config.get, keys)]) for x in trials})

    given = [key for key in keys if any(key in (x.given or x.config) for x in trials)]
    return given if kinds(given) == kinds(keys) else keys


def _named(found: list[Setting]) -> list[Setting]:
    folders = [str(setting.trials[0].folder).split("/") for setting in found]
    shared = len(os.path.commonprefix([parts[:-1] for parts in folders]))
    whole = ["/".join(parts[shared:]) for parts in folders]
    short = [re.sub(r"[_-]seed\d+$", "", name) for name in whole]
    names = short if len(set(short)) == len(short) else whole
    return [dataclasses.replace(x, name=name) for x, name in zip(found, names, strict=True)]


def table(found: Sequence[Setting]) -> str:
    """Where the keys' columns do not fit the terminal, the runs' names stand in for them."""
    width = shutil.get_terminal_size((120, 0)).columns
    lines = _aligned([setting.columns() for setting in found])
    if max(map(len, lines)) > width and found[0].values:
        lines = _aligned([setting.columns(by_name=True) for setting in found]) + [""]
        for setting in found:
            keys = (
                f"{key}={json.dumps(value, separators=(',', ':'), ensure_ascii=False)}"
                for key, value in setting.values.items()
            )
            text = f"{setting.name}: {' '.join(keys)}"
            lines += textwrap.wrap(text, width, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join([*lines, *glue_averages(found), *by_model(found)])


def _aligned(rows: Sequence[dict[str, Any]]) -> list[str]:
    def cell(row: dict[str, Any], name: str) -> str:
        if row[name] is not None and name in ("mean", "spread", "min", "max"):
            return f"{row[name]:.{3 if row['metric'].endswith('loss') else 2}f}"
        return "-" if row[name] is None else str(row[name])

    header = [name.rpartition(".")[2] for name in rows[0]]
    return aligned([header, *([cell(row, name) for name in row] for row in rows)])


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

    rows = [
        {"task": "", "run": setting.name} | setting.columns() | setting.all_means()
        for setting in found
    ]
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
