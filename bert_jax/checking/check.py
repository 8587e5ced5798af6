"""The stages of a check in their order, and the run's hours from what they measured."""

import dataclasses

from etils import epath

from bert_jax.checking import machines, numbers, timing
from bert_jax.checking.report import Report, duration
from bert_jax.checking.restart import check_restart
from bert_jax.checking.shards import check_shards
from bert_jax.checking.subject import Data
from bert_jax.config import Draft
from bert_jax.data.packing import Arrays
from bert_jax.runner import compilation, fitting, resolve
from bert_jax.runner.compilation import Compiled
from bert_jax.runner.job import Job
from bert_jax.runner.state import Start, starting_state
from bert_jax.runtime import devices, hardware, hosts, process
from bert_jax.tasks.pretraining.pretrain_records import is_by_epochs
from bert_jax.tasks.registry import TASK_KINDS
from bert_jax.training import loop
from bert_jax.training.evaluation import EvalStep, make_eval_step
from bert_jax.training.step import TrainStep, make_train_step


@dataclasses.dataclass(frozen=True)
class _Phase:
    steps: range
    batch: Arrays
    compiled: Compiled

    @property
    def length(self) -> int:
        return self.batch["token_ids"].shape[1]


@dataclasses.dataclass(frozen=True)
class _Program:
    """A job with all of its steps compiled."""

    job: Job
    train_step: TrainStep
    eval_step: EvalStep
    phases: list[_Phase]
    evaluations: list[Compiled]


def check(report: Report, draft: Draft, workdir: epath.Path) -> None:
    """Call it on every host, once they have joined. It raises a failure that it cannot go past."""
    machines.check_hosts(report, draft.locked())
    report.begin("devices")
    with hosts.together():
        mesh = devices.make_mesh(draft["mesh.fsdp"])
    machines.check_devices(report, mesh)

    report.begin("workdir")
    with machines.scratch_in(workdir) as scratch, compilation.enough_memory(draft):
        report.add("passed", f"Every host can write to {workdir}, and sees the first one's files.")

        report.begin("data")
        data = Data(draft, workdir, scratch)
        data.locate()
        job, past = data.open(mesh)
        resolve.log_choices(draft)
        start = starting_state(job, past)
        del past  # The checkpoint's arrays are on the devices now.
        _check_data(report, data, job)

        report.begin("attention")
        numbers.check_attention(report, job)
        with process.quiet_logger("bert_jax.tasks"):  # They would describe the data again.
            _check_training(report, data, dataclasses.replace(job, folder=scratch), start)


def _check_data(report: Report, data: Data, job: Job) -> None:
    if data.lack:
        text = f"The check makes up its rows. {data.lack}"
        report.add("warning" if data.is_misnamed else "skipped", text)
    elif data.records:
        check_shards(report, data.records)
    else:
        report.add("passed", f"The files are read, and make {job.task.steps:,} steps.")


def _check_training(report: Report, data: Data, job: Job, start: Start) -> None:
    report.begin("compilation")

    def attempt() -> _Program:
        if data.config == job.config:
            return _compile(job, start)
        smaller, _ = data.open(job.mesh)
        return _compile(dataclasses.replace(smaller, folder=job.folder), start)

    program = fitting.until_it_fits(attempt, data.draft)
    job, train_step = program.job, program.train_step
    state, first_step = start.state, int(start.state.step)
    _report_compilation(report, program)

    scanned = job if job.source.config.scan else data.with_compute(job, scan=True)
    plain = data.with_compute(job, dtype="float32", kernel="", scan=True, remat=True)
    # These come first, since a model that has learnt its rows by heart has only a faint gradient.
    for phase in program.phases:
        report.begin(f"length {phase.length} loss")
        state = numbers.check_numbers(report, scanned, plain, train_step, state, phase.steps)
    step_seconds = []
    for phase in program.phases:
        report.begin(f"length {phase.length} speed")
        state, seconds = timing.check_speed(
            report, job, train_step, state, phase.steps, has_input=not data.lack
        )
        step_seconds.append(seconds)

    report.begin("evaluation")
    evaluation_seconds = {
        split: timing.evaluation_seconds(job, program.eval_step, state.params, evaluation)
        for split, evaluation in job.task.evaluations.items()
    }
    if taken := [f"{split} takes {duration(s)}" for split, s in evaluation_seconds.items()]:
        report.add("passed", f"The split {', and '.join(taken)}.", seconds=evaluation_seconds)
    else:
        report.add("skipped", "There is no held-out data.")

    report.begin("checkpoint")
    save_seconds = check_restart(report, job, train_step, state, program.phases[0].batch)

    report.begin("time")
    if data.lack and (TASK_KINDS[job.config.task].fine_tunes or is_by_epochs(job.config)):
        report.add("skipped", "It depends on data that the check has not read.")
    else:
        _report_time(
            report, job, first_step, start.competes, step_seconds, evaluation_seconds, save_seconds
        )


def _compile(job: Job, start: Start) -> _Program:
    """As `compile_run` does, but also the phases that a resumed run has behind it."""
    task, state, parts = job.task, start.state, job.config.train.accumulation
    train_step = make_train_step(task, start.optimizer, job.mesh, state, job.config.seed, parts)
    phases = []
    for steps in task.phases():
        (batch, *_), _ = compilation.batch_shapes(job, steps)
        compiled = compilation.compile_step(job, train_step, state, batch, parts)
        phases.append(_Phase(steps, batch, compiled))
    eval_step = make_eval_step(task, job.mesh, parts)
    idle = compilation.bytes_on_device(state.optimizer)
    evaluations = compilation.compile_evaluations(job, eval_step, state.params, idle)
    return _Program(job, train_step, eval_step, phases, evaluations)


def _report_compilation(report: Report, program: _Program) -> None:
    encoder, capacity = program.job.source.config, hardware.memory_capacity()
    steps = {
        "{:,} rows of {}".format(*phase.batch["token_ids"].shape): phase.compiled
        for phase in program.phases
    }
    if program.evaluations:
        steps["evaluation"] = max(program.evaluations, key=lambda each: each.memory_bytes)
    compiled = [phase.compiled for phase in program.phases] + program.evaluations
    seconds = sum(each.seconds for each in compiled)
    accumulation = program.job.config.train.accumulation
    needs = ", ".join(f"{c.memory_bytes / 2**30:.2f} GiB for {name}" for name, c in steps.items())
    text = (
        f"It took {duration(seconds)}, with {'scanned' if encoder.scan else 'unrolled'} layers in "
        f"{encoder.dtype}, and train.accumulation={accumulation}. A device needs {needs}."
    )
    if capacity:
        text += f" It has {capacity / 2**30:.2f} GiB."
    memory = {name: each.memory_bytes for name, each in steps.items()}
    figures = {"seconds": seconds, "memory_bytes": memory, "capacity_bytes": capacity}
    report.add(
        "passed", text, scan=encoder.scan, dtype=encoder.dtype, accumulation=accumulation, **figures
    )


def _report_time(
    report: Report,
    job: Job,
    first_step: int,
    start_competes: bool,
    step_seconds: list[float],
    evaluation_seconds: dict[str, float],
    save_seconds: float,
) -> None:
    config, task = job.config, job.task

    def times_due(*intervals: int) -> int:
        """After the last step too."""
        due = {task.steps}.union(*(range(0, task.steps, every) for every in intervals if every))
        return sum(step > first_step for step in due)

    training = sum(
        seconds * len(range(max(first_step, steps.start), steps.stop))
        for steps, seconds in zip(task.phases(), step_seconds, strict=True)
    )
    training *= 1 + len(task.folds) * (not job.earlier)
    # Every split is evaluated at the start if that is asked for, and with a test split at the end.
    has_test = any(evaluation.at_end for evaluation in task.evaluations.values())
    whole = int(has_test) + int(config.eval.at_start and not job.earlier)
    periodic = times_due(loop.evaluation_interval(task, config.eval.every))
    periodic += int(start_competes and not config.eval.at_start)
    evaluating = sum(
        evaluation_seconds[split] * (whole if evaluation.at_end else whole + periodic)
        for split, evaluation in task.evaluations.items()
    )
    saving = save_seconds * times_due(config.checkpoint.every, config.checkpoint.keep_every)

    total = training + evaluating + saving
    what = f"From step {first_step:,} on, the run" if first_step else "The run"
    shares = {"training": training, "evaluation": evaluating, "saving": saving}
    listed = ", ".join(
        f"{duration(seconds)} of {name}" for name, seconds in shares.items() if seconds
    )
    text = (
        f"{what} will take about {duration(total)}: {listed}. Starting, preparing records and "
        "compiling come on top of that."
    )
    if first_step >= task.steps:
        text = "The run has finished."
    figures = {f"{name}_seconds": seconds for name, seconds in shares.items()}
    report.add("passed", text, hours=total / 3600, **figures)
