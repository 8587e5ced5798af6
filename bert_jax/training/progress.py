"""Reports training: a bar on a terminal, plain lines elsewhere, metrics.jsonl and TensorBoard."""

import json
import logging
import time

import tensorboardX
import tqdm
from etils import epath

from bert_jax import paths
from bert_jax.training.task import Results, Task
from bert_jax.training.workdir import METRICS_FILE

FORMAT_VERSION = 1

_log = logging.getLogger(__name__)


def overall(scores: dict[str, float]) -> dict[str, float]:
    """Without those for each class, which are named like `f1/positive`."""
    return {name: value for name, value in scores.items() if "/" not in name}


def format_scores(scores: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.{0 if isinstance(value, int) else 3 if 'loss' in name else 2}f}"
        for name, value in overall(scores).items()
    )


def log_results(step: int, results: Results) -> None:
    for split, scores in results.items():
        _log.info("step %d  %s: %s", step, split, format_scores(scores))


class Progress:
    def __init__(self, folder: epath.Path, task: Task, start: int, every: int) -> None:
        """Drops what a killed run logged after its checkpoint: those steps are logged again."""
        self._file, self._task, self._every = folder / METRICS_FILE, task, every
        # A kill in the middle of a write leaves a last line without its end.
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        kept = [line for line in lines if line.strip() and json.loads(line)["step"] <= start]
        paths.write_text(self._file, "".join(f"{line}\n" for line in kept))
        self._events = tensorboardX.SummaryWriter(
            str(folder / "tensorboard"), purge_step=start + 1, filename_suffix=f".{time.time_ns()}"
        )
        self._bar = tqdm.tqdm(
            total=task.steps,
            initial=start,
            disable=None,  # None turns it off unless this is a terminal.
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
        )
        self._first_step = start + 1
        self._restart_clock(start)

    def _restart_clock(self, step: int) -> None:
        self._since, self._since_step, self._tokens = time.perf_counter(), step, 0.0

    def advance(self, step: int, values: dict[str, float], results: Results) -> None:
        """Call it as each step's values arrive. `results` are those of an evaluation at it."""
        steps, work = self._task.steps, self._task.work
        seconds = time.perf_counter() - self._since
        self._tokens += values["tokens"]
        speed = self._tokens / seconds
        left = seconds * (work(steps) - work(step)) / (work(step) - work(self._since_step))
        pace = f"{speed:,.0f} tokens/s, {tqdm.tqdm.format_interval(left)} left"
        self._bar.set_postfix_str(f"loss {values['loss']:.3f}, {pace}", refresh=False)
        self._bar.update()

        log = step % self._every == 0 or step == steps
        if log or results:
            scores = {f"{s}/{k}": v for s in results for k, v in overall(results[s]).items()}
            self._write(step, values | {"tokens_per_second": speed} | scores)
        if log and self._bar.disable:
            _log.info(
                f"step {step}/{steps}, loss {values['loss']:.4f}, {values['examples']} examples, "
                f"{values['tokens']} tokens, {pace}"
            )
        log_results(step, results)
        if log or step == self._first_step:  # The first step is mostly compilation.
            self._restart_clock(step)

    def leave_out(self, seconds: float) -> None:
        """Keeps time spent on evaluation out of the training speed."""
        self._since += seconds

    def _write(self, step: int, values: dict[str, float]) -> None:
        with self._file.open("a") as file:
            file.write(
                json.dumps({"step": step, **values, "format_version": FORMAT_VERSION}) + "\n"
            )
        for name, value in values.items():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        self._bar.close()
        self._events.close()
