"""A run compiles all of its steps first, so that one which does not fit cannot fail it late."""

import contextlib
import dataclasses
import itertools
import json
import re

import jax
import pytest
from pod import pod
from support import configure, flags, logged, losses, saved

import bert_jax
from bert_jax import UserError
from bert_jax.config import Draft
from bert_jax.data.packing import pad_rows
from bert_jax.planning.outline import on_tpu
from bert_jax.runner import compilation, fitting, settings
from bert_jax.runner.memory import chip_memory
from bert_jax.runtime import hardware
from bert_jax.tasks.pretraining import pretrain
from bert_jax.training import chunks, loop
from bert_jax.training.step import abstract_state

# The run may not change these to save memory.
AS_GIVEN = {"train.accumulation": 1, "train.remat": False}


@pytest.fixture
def refuse(monkeypatch):
    """Makes the compiler refuse the steps for which a function of the job and the length holds."""
    real = compilation.compile_step

    def fail(_):
        raise jax.errors.JaxRuntimeError("INTERNAL: words that no release has used yet")

    def refuse(is_refused):
        def compile_step(job, step, state, batch, *arguments, **options):
            with monkeypatch.context() as patch:
                if is_refused(job, batch["token_ids"].shape[1]):
                    patch.setattr(compilation, "memory_bytes", fail)
                return real(job, step, state, batch, *arguments, **options)

        monkeypatch.setattr(compilation, "compile_step", compile_step)

    return refuse


@pytest.fixture
def compiled_late(monkeypatch, caplog):
    """Gives the names of what was compiled from the first step on."""
    train = loop.train

    def logging_train(task, train_step, *arguments, **options):
        def step(state, batch):
            if not int(state.step):
                stack.enter_context(jax.log_compiles())
                jax.jit(lambda x: x + 1)(0)  # It shows that the log works.
            return train_step(state, batch)

        with contextlib.ExitStack() as stack:
            return train(task, step, *arguments, **options)

    monkeypatch.setattr(loop, "train", logging_train)
    return lambda: re.findall(r"XLA compilation of (\S+)", caplog.text)


@pytest.mark.slow
def test_no_step_and_no_save_is_compiled_once_training_has_begun(
    two_phases, tmp_path, compiled_late
):
    settings = two_phases | {"eval.every": 3, "model.width": 24}  # No other test has these shapes.
    bert_jax.run(configure("tiny_cpu", settings), tmp_path)
    assert len({line["tokens"] > 8 * 16 for line in logged(tmp_path)}) == 2
    assert compiled_late() == ["jit(<lambda>)"]


def test_the_smaller_shapes_of_the_first_batches_are_compiled_beforehand_too(
    pretraining, tmp_path, compiled_late
):
    def build(*arguments):
        task = pretrain.build(*arguments)

        def batches(start):
            return map(pad_rows, task.batches(start), itertools.cycle([12, 20]))

        return dataclasses.replace(task, batches=batches, phase_ends=())

    bert_jax.run(configure("tiny_cpu", pretraining), tmp_path, build=build)
    assert compiled_late() == ["jit(<lambda>)"]


def test_a_task_whose_batches_can_be_read_only_once_loses_none(pretraining, trained, tmp_path):
    def build(*arguments):
        task = pretrain.build(*arguments)
        batches = task.batches(0)
        return dataclasses.replace(task, batches=lambda _: batches, phase_ends=())

    bert_jax.run(configure("tiny_cpu", pretraining), tmp_path, build=build)
    assert losses(tmp_path) == losses(trained)


def test_a_later_phase_that_does_not_fit_ends_the_run_before_its_first_step(
    two_phases, tmp_path, refuse
):
    refuse(lambda _, length: length == 32)
    with pytest.raises(UserError, match="(?s)8 rows of 32 tokens does not fit.*train.remat=true"):
        bert_jax.run(configure("tiny_cpu", two_phases | AS_GIVEN), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_step_that_compiles_and_needs_more_than_a_device_has_does_not_fit(
    pretraining, tmp_path, monkeypatch
):
    monkeypatch.setattr(hardware, "memory_capacity", lambda: 1000)
    with pytest.raises(UserError, match="does not fit in memory: it needs"):
        bert_jax.run(configure("tiny_cpu", pretraining | AS_GIVEN), tmp_path)


def test_a_backend_that_gives_no_account_of_memory_still_trains(pretraining, tmp_path, monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda _: None)
    bert_jax.run(configure("tiny_cpu", pretraining), tmp_path)
    assert saved(tmp_path)[-1] == 12


@pytest.mark.slow
def test_a_step_that_does_not_fit_is_taken_in_chunks_and_a_resume_remembers(
    pretraining, trained, tmp_path, refuse, messages
):
    refuse(lambda job, _: job.config.train.accumulation == 1)
    results = bert_jax.run(configure("tiny_cpu", pretraining), tmp_path)
    assert dict(losses(tmp_path)) == pytest.approx(dict(losses(trained)), rel=1e-5)
    expected = json.loads((trained / "results.json").read_text())["dev"]
    assert results["dev"] == pytest.approx(expected, rel=1e-5)
    bert_jax.run(configure("tiny_cpu", pretraining), tmp_path)
    assert messages.text.count("Going on with train.accumulation=2") == 1


@pytest.mark.parametrize("spec", ["roberta", "modern", "large_tpu:lamb"])
def test_a_shipped_config_is_fitted_to_one_device(spec):
    draft = Draft(configure(spec, {"model.layers": 2, "data.usual_vocab": ""}))
    _, task, batches = on_tpu(draft, fitting.Devices(1, 1, capacity := 16 * 2**30))
    accumulation = draft["train.accumulation"]
    state = abstract_state(task, settings.optimizer(draft.locked(), task))

    def needed(batch, parts):
        rows = chunks.rows_in_chunk(len(batch["token_ids"]), 1, parts)
        return sum(chip_memory(task, state, batch, rows, 1, parts).values())

    assert all(needed(batch, accumulation) < capacity for batch in batches)
    assert any(needed(batch, accumulation // 2) > capacity * 0.9 for batch in batches)
    sizes = [len(batch["token_ids"]) for batch in batches]
    assert [chunks.padded_rows(size, 1, accumulation) for size in sizes] == sizes


def test_unrolled_layers_that_do_not_fit_are_scanned(
    pretraining, trained, tmp_path, monkeypatch, refuse, messages
):
    refuse(lambda job, _: not job.task.encoder.scan)
    monkeypatch.setattr(settings, "may_need_scan", lambda config, *_: config.train.scan is None)
    bert_jax.run(configure("tiny_cpu", pretraining | AS_GIVEN), tmp_path)
    assert "Going on with train.scan=true" in messages.text
    assert dict(losses(tmp_path)) == pytest.approx(dict(losses(trained)), rel=1e-5)


@pytest.mark.parametrize("kind", [ValueError, jax.errors.JaxRuntimeError])
def test_memory_that_runs_out_in_a_later_step_gets_advice(pretraining, tmp_path, monkeypatch, kind):
    train = loop.train

    def with_little_memory(task, train_step, *arguments, **options):
        def step(state, batch):
            if int(state.step) == 3:
                raise kind("RESOURCE_EXHAUSTED: Out of memory allocating 5 bytes.")
            return train_step(state, batch)

        return train(task, step, *arguments, **options)

    monkeypatch.setattr(loop, "train", with_little_memory)
    with pytest.raises(UserError, match="(?s)ran out of memory.*--config.train.accumulation=2"):
        bert_jax.run(configure("tiny_cpu", pretraining | AS_GIVEN), tmp_path)
    assert saved(tmp_path) == [2]


@pytest.mark.slow
def test_all_hosts_scan_when_one_cannot_compile(pretraining, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("AS_ON_AN_ACCELERATOR", "1")
    arguments = flags("tiny_cpu", pretraining | AS_GIVEN, tmp_path / "run")
    statuses, logs = pod(2, arguments, tmp_path, REFUSE_UNROLLED=1)
    assert statuses == [0, 0] and "Going on with train.scan=true" in "".join(logs), logs
    assert dict(losses(tmp_path / "run")) == pytest.approx(dict(losses(trained)), rel=1e-5)
