"""Learning curves of runs, against their steps, tokens, FLOPs or time."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from bert_jax.errors import UserError
from bert_jax.sweeps.report import Setting
from bert_jax.sweeps.trials import Trial

# An axis's title, and what one step adds to it by a line of the log.
_AXES: dict[str, tuple[str, Callable[[dict[str, float]], float]]] = {
    "steps": ("step", lambda line: 1),
    "tokens": ("tokens", lambda line: line["tokens"]),
    "flops": ("FLOPs", lambda line: line["flops"]),
    "time": ("minutes of training", lambda line: line["tokens"] / line["tokens_per_second"] / 60),
}
_LONGEST_LABEL = 50
_INCHES_OF_LABEL = 0.21


def positions(trial: Trial, against: str) -> list[float]:
    """Of the lines of its log. Each line stands for the steps since the one before."""
    log, of_step = trial.log(), _AXES[against][1]
    if against == "flops" and not all("flops" in line for line in log):
        raise UserError(f"The log of {trial.folder} has no FLOPs. Use --against tokens.")
    steps = itertools.pairwise([0, *(line["step"] for line in log)])
    added = ((last - first) * of_step(x) for (first, last), x in zip(steps, log, strict=True))
    return list(itertools.accumulate(added))


def figure(found: Sequence[Setting], against: str = "steps") -> Any:
    """For each task, the training loss and the dev score. A setting's seeds share a colour."""
    from matplotlib.figure import Figure

    tasks = collections.Counter(setting.task for setting in found)
    heights = [max(3.2, 0.8 + _INCHES_OF_LABEL * count) for count in tasks.values()]
    figure = Figure((13, sum(heights)), layout="constrained")
    rows = figure.subplots(len(tasks), 2, squeeze=False, height_ratios=heights)
    labels = sorted({_label(setting) for setting in found})
    for task, (left, right) in zip(tasks, rows, strict=True):
        for setting in (setting for setting in found if setting.task == task):
            metric, index = setting.trials[0].metric, labels.index(_label(setting))
            style = {"color": f"C{index % 10}", "linestyle": ("-", "--", ":")[index // 10 % 3]}
            for number, trial in enumerate(setting.trials):
                lines = list(zip(positions(trial, against), trial.log(), strict=True))
                label = "" if number else _label(setting)
                for axes, key, marker in (left, "loss", ""), (right, f"dev/{metric}", "o"):
                    own = [(x, line[key]) for x, line in lines if key in line]
                    xs, ys = [x for x, _ in own], [y for _, y in own]
                    axes.plot(xs, ys, marker=marker, label=label, alpha=0.8, **style)
        left.set(title=f"{task}: training loss of one batch", xlabel=_AXES[against][0])
        right.set(title=f"{task}: dev {metric}", xlabel=_AXES[against][0])
        right.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1.02, 1))
    return figure


def _label(setting: Setting) -> str:
    label = setting.label if 0 < len(setting.label) <= _LONGEST_LABEL else setting.name
    return label[-2 * _LONGEST_LABEL :].lstrip("_").replace("$", r"\$")
