"""Reports training: a bar on a terminal, plain lines elsewhere, metrics.jsonl and TensorBoard."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import tensorboardX.summary
import tqdm
from etils import epath

from bert_jax.runtime import hardware, hosts
from bert_jax.storage.log_folder import LogFolder
from bert_jax.storage.workdir import METRICS_FILE
from bert_jax.training.settings import LoopSettings
from bert_jax.training.task import Results, Task

FORMAT_VERSION = 1

_PROFILED_STEPS = 5
_FRACTIONS = ("loss", "calibration_error")

_log = logging.getLogger(__name__)


def overall(scores: dict[str, float]) -> dict[str, float]:
    """Without those for each class, which are named like `f1/positive`."""
    return {name: value for name, value in scores.items() if "/" not in name}


def format_scores(scores: dict[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.{0 if isinstance(value, int) else 3 if name.endswith(_FRACTIONS) else 2}f}"
        for name, value in overall(scores).items()
    )


def log_results(step: int, results: Results) -> None:
    for split, scores in results.items():
        _log.info("step %d  %s: %s", step, split, format_scores(scores))


class Progress:
    """Only the first host writes anything."""

    def __init__(self, folder: epath.Path, task: Task, start: int, settings: LoopSettings) -> None:
        self._task, self._every, self._on_log = task, settings.log_every, settings.on_log
        # What a step of each phase costs beside those of the others, for the time that is left.
        self._costs = [1] * len(task.phases())
        if self._costs[1:] and task.largest_batches:
            self._costs = [batch["token_ids"].size for batch in task.largest_batches()]
        self._files = _Files(folder, start) if hosts.is_first() else None
        if self._files:
            self._files.describe(settings.hyperparameters)
        self._peak = hardware.peak_flops(task.encoder.dtype)  # Now, while a GPU is idle.
        self._profile_until = 0
        self._bar = tqdm.tqdm(
            total=task.steps,
            initial=start,
            disable=None if self._files else True,  # None: off, unless this is a terminal.
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}",
        )
        self._first_step = start + 1
        self._restart_clock(start)

    def _work_until(self, step: int) -> int:
        phases = zip(self._task.phases(), self._costs, strict=True)
        return sum(cost * len(range(steps.start, min(step, steps.stop))) for steps, cost in phases)

    def _restart_clock(self, step: int) -> None:
        self._since, self._since_step = time.perf_counter(), step
        self._tokens = self._flops = self._waited = 0.0

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._waited += time.perf_counter() - began

    def profile_from(self, step: int) -> None:
        if self._files and not self._profile_until:
            self._profile_until = step + _PROFILED_STEPS - 1
            jax.profiler.start_trace(self._files.tensorboard)

    def _end_profile(self) -> None:
        self._profile_until = 0
        jax.profiler.stop_trace()
        _log.info("Wrote a profile. Open the workdir's tensorboard folder with XProf.")

    def advance(self, step: int, values: dict[str, float], results: Results) -> None:
        """Call it as each step's values arrive. `results` are those of an evaluation at it."""
        steps, work = self._task.steps, self._work_until
        seconds = time.perf_counter() - self._since
        values = dict(values)
        self._tokens += values["tokens"]
        self._flops += values["flops"]
        speed, wait = self._tokens / seconds, 100 * self._waited / seconds
        left = seconds * (work(steps) - work(step)) / (work(step) - work(self._since_step))
        pace = f"{speed:,.0f} tokens/s, {tqdm.tqdm.format_interval(left)} left"
        self._bar.set_postfix_str(f"loss {values['loss']:.3f}, {pace}", refresh=False)
        self._bar.update()

        log = step % self._every == 0 or step == steps
        mfu = {"mfu": 100 * self._flops / seconds / self._peak} if self._peak else {}
        if self._files and (log or results):
            scores = {f"{s}/{k}": v for s in results for k, v in overall(results[s]).items()}
            pacing = {"tokens_per_second": speed, **mfu, "input_wait": wait}
            self._files.write(step, values | pacing | scores)
            if self._on_log:
                with self.paused():
                    self._on_log(step, values | pacing | scores)
        if self._files and log and self._bar.disable:
            share = f"MFU {mfu['mfu']:.0f}%, " if mfu else ""
            _log.info(
                f"step {step}/{steps}, loss {values['loss']:.4f}, {values['examples']} examples, "
                f"{values['tokens']} tokens, {share}input wait {wait:.0f}%, {pace}"
            )
        if step == self._profile_until:
            self._end_profile()
        log_results(step, results)
        if log or step == self._first_step:  # The first step is mostly compilation.
            self._restart_clock(step)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps the time spent inside, such as on evaluation, out of the training speed."""
        began = time.perf_counter()
        yield
        self._since += time.perf_counter() - began

    def flush(self) -> None:
        if self._files:
            self._files.folder.share(now=True)

    def close(self) -> None:
        self._bar.close()
        if self._profile_until:
            self._end_profile()
        if self._files:
            self._files.close()


class _Files:
    def __init__(self, workdir: epath.Path, start: int) -> None:
        """Drops what a killed run logged after its checkpoint: those steps are logged again."""
        self.folder = LogFolder(workdir, METRICS_FILE)
        self.tensorboard = str(self.folder.local / "tensorboard")
        self._metrics = self.folder.local / METRICS_FILE
        with self._metrics.open("a+b") as file:
            file.seek(0)
            file.truncate(_end_of_step(file.read(), start))
        self._events = tensorboardX.SummaryWriter(
            self.tensorboard, purge_step=start + 1, filename_suffix=f".{time.time_ns()}"
        )

    def describe(self, settings: Mapping[str, Any]) -> None:
        """Only the start of a session, from which TensorBoard finds the columns of all runs."""
        plain = {
            k: str(v) if isinstance(v, list) else v for k, v in settings.items() if v is not None
        }
        _, start, _ = tensorboardX.summary.hparams(plain, {})
        self._events.file_writer.add_summary(start)

    def write(self, step: int, values: dict[str, float]) -> None:
        line = json.dumps({"step": step, **values, "format_version": FORMAT_VERSION})
        with self._metrics.open("a") as file:
            file.write(f"{line}\n")
        for name, value in values.items():
            self._events.add_scalar(name, value, step)
        self.folder.share()

    def close(self) -> None:
        self._events.close()
        self.folder.close()


def _end_of_step(log: bytes, step: int) -> int:
    """Works back from the end. A kill in the middle of a write leaves a broken last line."""
    end = log.rfind(b"\n") + 1
    while end:
        start = log.rfind(b"\n", 0, end - 1) + 1
        with contextlib.suppress(ValueError):
            if json.loads(log[start:end])["step"] <= step:
                break
        end = start
    return end
