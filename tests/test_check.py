"""`bert-jax check` passes where a run would, and names each fault that is planted for it."""

import dataclasses
import itertools
import json
import os
import shutil
import signal
import time

import jax
import pytest
from pod import pod
from support import REFERENCE, WORDS, configure, flags, logged, write_table

import bert_jax
from bert_jax import cli, kernel_check
from bert_jax.checking import check as stages
from bert_jax.checking import machines, numbers, restart, subject, timing
from bert_jax.data import manifest, stream
from bert_jax.io.datasets import tfds
from bert_jax.model import kernels
from bert_jax.runner import compilation
from bert_jax.runtime import hardware
from bert_jax.storage import checkpoints
from bert_jax.training import loop

SMALL = {"model.layers": 1, "model.width": 16, "train.batch_size": 8}


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    """Gives the findings by name, once it has seen that the exit status agrees with them."""
    monkeypatch.setattr(timing, "_STEP_SECONDS", 0.01)
    monkeypatch.setattr(timing, "_EVALUATION_SECONDS", 0.01)

    def check(spec, settings, workdir=tmp_path / "new" / "run"):
        status = cli.main(["check", "--json", *flags(spec, settings, workdir)])
        report = json.loads(capsys.readouterr().out)
        failed = [each for each in report["findings"] if each["status"] == "failed"]
        assert (status, report["passed"]) == (int(bool(failed)), not failed)
        assert not (tmp_path / "new").exists()
        return {each["name"]: each for each in report["findings"]}

    return check


@pytest.fixture
def without_training(monkeypatch):
    """For what a check finds before it compiles."""
    monkeypatch.setattr(stages, "_check_training", lambda *_: None)


def failures(findings):
    return {name: each["text"] for name, each in findings.items() if each["status"] == "failed"}


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.slow
def test_it_tries_each_phase_and_adds_up_the_runs_time(check, two_phases, tmp_path):
    settings = two_phases | {"mesh.fsdp": 2, "train.accumulation": 2, "eval.every": 4}
    found = check("tiny_cpu", settings)
    assert not failures(found) and found["devices"]["figures"]["mesh"] == {"data": 2, "fsdp": 2}
    assert found["data"]["figures"]["files_read"] == 4
    assert set(found["compilation"]["figures"]["memory_bytes"]) == {
        *("8 rows of 16", "8 rows of 32", "evaluation")
    }
    short, long = (found[f"length {n} speed"]["figures"]["step_seconds"] for n in (16, 32))
    evaluation = sum(found["evaluation"]["figures"]["seconds"].values())
    save = found["checkpoint"]["figures"]["pause_seconds"]
    seconds = 6 * short + 6 * long + 3 * evaluation + 6 * save
    assert found["time"]["figures"]["hours"] == pytest.approx(seconds / 3600)

    bert_jax.run(configure("tiny_cpu", settings), tmp_path / "real")
    first_loss = logged(tmp_path / "real")[0]["loss"]
    assert found["length 16 loss"]["figures"]["loss"] == pytest.approx(first_loss, rel=1e-6)


@pytest.mark.slow
def test_a_runs_workdir_is_left_as_it_was_and_only_the_rest_is_timed(
    check, pretraining, trained, tmp_path
):
    run = shutil.copytree(trained, tmp_path / "run")
    before = contents(run)
    found = check("tiny_cpu", pretraining | {"train.steps": 20}, run)
    assert not failures(found) and contents(run) == before
    step = found["length 32 speed"]["figures"]["step_seconds"]
    assert found["time"]["figures"]["training_seconds"] == pytest.approx(8 * step)
    found = check("tiny_cpu", pretraining | {"seed": 5}, run)
    assert "seed was 0, is now 5" in failures(found)["data"] and contents(run) == before


@pytest.mark.slow
def test_it_needs_no_records(check, tmp_path):
    settings = SMALL | {"data.dir": tmp_path / "absent", "vocab": REFERENCE / "pretraining"}
    found = check("large_tpu", settings)
    assert not failures(found) and "bert-jax prepare" in found["data"]["text"]
    assert found["data"]["status"] == "warning"  # It may be a slip of the pen.
    assert [found[f"length {n} speed"]["figures"]["steps"] for n in (128, 512)] == [900000, 100000]
    assert found["time"]["figures"]["hours"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("has_data", [True, False])
def test_it_takes_fine_tuning_with_or_without_data(check, tmp_path, has_data):
    settings = {"init": REFERENCE / "pretraining", "data.max_length": 16}
    if has_data:
        rows = [["text", "label"], *([f"{a} {b}", a < b] for a in WORDS for b in WORDS)]
        settings["data.train"] = write_table(tmp_path / "table.csv", rows)
    found = check("classify", settings)
    assert not failures(found)
    assert found["time"]["status"] == ("passed" if has_data else "skipped")


@pytest.mark.parametrize("spec", ["embedding", "reranker", "ner", "glue:mrpc"])
def test_any_task_may_come_without_data(check, without_training, spec):
    found = check(spec, {"init": REFERENCE / "pretraining", "data.max_length": 16})
    assert found["data"]["status"] == "skipped" and not failures(found)


@pytest.mark.parametrize("is_small", [True, False])
def test_raw_text_is_prepared_only_if_it_is_small(
    check, corpus, monkeypatch, without_training, is_small
):
    monkeypatch.setattr(subject, "_MOST_BYTES_TO_PREPARE", corpus.stat().st_size - (not is_small))
    found = check("modern:small", {"data.train": corpus, "data.vocab_size": 280, "model.layers": 1})
    assert found["data"]["status"] == ("passed" if is_small else "skipped")


def test_text_from_tfds_is_not_taken_for_a_file(check, monkeypatch, without_training):
    monkeypatch.setattr(tfds, "count_shards", lambda *_: 1)
    found = check("modern:small", {"data.train": "tfds:some_corpus", "model.layers": 1})
    assert found["data"]["status"] == "skipped"


@pytest.mark.slow
def test_many_loose_records_are_used_only_once_a_run_has_counted_them(
    check, pretraining, records, tmp_path, monkeypatch, without_training
):
    monkeypatch.setattr(subject, "_MOST_BYTES_TO_COUNT", 0)
    files = {"data.dir": "", "data.train": records / "train-*", "vocab": records}
    settings = pretraining | files | {"train.steps": 1}
    assert check("tiny_cpu", settings)["data"]["status"] == "skipped"
    bert_jax.run(configure("tiny_cpu", settings), tmp_path / "run")
    monkeypatch.delattr(manifest, "_count")
    assert check("tiny_cpu", settings, tmp_path / "run")["data"]["status"] == "passed"


def test_the_text_report_has_the_versions_and_the_remedy_and_no_secret(
    pretraining, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    assert cli.main(["check", *flags("tiny_cpu", pretraining | {"mesh.fsdp": 3}, tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert "FAILED   devices" in out and "a divisor" in out and "hf_secret" not in out
    assert f"jax {jax.__version__}," in out and "Traceback" not in err


def test_an_unwritable_folder_is_named(check, pretraining, tmp_path):
    (tmp_path / "file").write_text("")
    cause = failures(check("tiny_cpu", pretraining, tmp_path / "file" / "run"))["workdir"]
    assert f"{tmp_path}/file/run cannot be written" in cause and "another --workdir" in cause


def test_an_accelerator_that_jax_does_not_see_is_named(check, pretraining, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS")
    monkeypatch.setenv("BERT_JAX_DISTRIBUTED", "0")
    chips = "num_available_tpu_chips_and_device_id"
    monkeypatch.setattr(machines.hardware_utils, chips, lambda: (4, None))
    assert 'the extra "tpu"' in failures(check("tiny_cpu", pretraining))["devices"]


def test_a_damaged_shard_is_named(check, pretraining, records, tmp_path):
    copy = shutil.copytree(records, tmp_path / "records")
    shard = max(copy.glob("*.tfrecord"), key=os.path.getsize)
    content = bytearray(shard.read_bytes())
    content[-50] ^= 1
    shard.write_bytes(content)
    cause = failures(check("tiny_cpu", pretraining | {"data.dir": copy}))["data"]
    assert f"{shard} is truncated, damaged" in cause and "Copy it again" in cause


def test_a_phase_that_does_not_fit_is_named(check, two_phases, monkeypatch):
    sizes, two_phases = iter([1, 3]), two_phases | {"train.accumulation": 1, "train.remat": False}
    monkeypatch.setattr(compilation, "memory_bytes", lambda _: next(sizes) * 2**30)
    monkeypatch.setattr(hardware, "memory_capacity", lambda: 2 * 2**30)
    cause = failures(check("tiny_cpu", two_phases))["compilation"]
    assert "8 rows of 32 tokens does not fit" in cause and "--config.train.remat=true" in cause


def test_a_kernel_with_wrong_numbers_is_named(check, pretraining, monkeypatch, without_training):
    monkeypatch.setattr(kernel_check, "kernel_for", lambda _: "interpreted")
    monkeypatch.setattr(kernels, "attend", lambda _, q, k, v, *__: v)
    cause = failures(check("tiny_cpu", pretraining | {"model.dropout": 0}))["attention"]
    assert "differs from plain attention" in cause and "fused_attention=false" in cause


@pytest.mark.slow
def test_a_step_with_a_wrong_gradient_fails(check, pretraining, monkeypatch):
    real = numbers.make_gradients

    def with_other_dropout(task, mesh, params, seed, parts):
        return real(task, mesh, params, seed + (not task.encoder.remat), parts)

    monkeypatch.setattr(numbers, "make_gradients", with_other_dropout)
    assert list(failures(check("tiny_cpu", pretraining))) == ["length 32 loss"]


@pytest.mark.slow
def test_a_comparison_that_does_not_fit_is_no_failure(check, pretraining, monkeypatch):
    monkeypatch.setattr(numbers, "bytes_on_device", lambda _: 2**50)
    found = check("tiny_cpu", pretraining)
    assert not failures(found) and "It was not compared" in found["length 32 loss"]["text"]


@pytest.mark.slow
def test_a_resume_that_loses_the_optimizers_state_fails(check, pretraining, monkeypatch):
    real = checkpoints.load_newest

    def forgetful(folder):
        found = real(folder)
        return dataclasses.replace(found, moments=jax.tree.map(lambda x: 0 * x, found.moments))

    monkeypatch.setattr(checkpoints, "load_newest", forgetful)
    assert "not those that were saved" in failures(check("tiny_cpu", pretraining))["checkpoint"]


@pytest.mark.slow
def test_slow_input_a_slow_save_and_a_small_disk_get_warnings(check, pretraining, monkeypatch):
    parse = stream.parse

    def slowly(*arguments):
        for batch in parse(*arguments):
            time.sleep(0.2)
            yield batch

    monkeypatch.setattr(stream, "parse", slowly)
    monkeypatch.setattr(restart, "_NOTICE_SECONDS", 0)
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    found = check("tiny_cpu", pretraining)
    speed, checkpoint = found["length 32 speed"], found["checkpoint"]
    assert not failures(found) and speed["status"] == checkpoint["status"] == "warning"
    assert "input is too slow" in speed["text"]
    assert "lower checkpoint.every" in checkpoint["text"] and "Make room" in checkpoint["text"]


def test_a_check_that_is_stopped_leaves_nothing(pretraining, tmp_path, monkeypatch):
    # The kernel's check takes any error for a fault of the kernel.
    monkeypatch.setattr(kernel_check, "kernel_for", lambda _: "interpreted")
    monkeypatch.setattr(kernel_check, "differences", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        cli.main(["check", *flags("tiny_cpu", pretraining, tmp_path / "run")])
    assert list(tmp_path.iterdir()) == [] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(loop, "_compile_saving", 1), (checkpoints.Saver, "save", 1), (checkpoints.Saver, "close", 2)],
)
def test_ctrl_c_around_a_save_ends_the_check_and_leaves_nothing(
    pretraining, tmp_path, monkeypatch, owner, name, call
):
    real, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments, **options):
        if next(calls) == call:
            signal.raise_signal(signal.SIGINT)
        real(*arguments, **options)
        finished.append(name)

    finished = []
    monkeypatch.setattr(timing, "_STEP_SECONDS", 0.01)
    monkeypatch.setattr(owner, name, interrupted)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
    status = cli.main(["check", *flags("tiny_cpu", pretraining, tmp_path / "run")])
    signal.signal(signal.SIGINT, before)
    assert (status, len(finished), list(tmp_path.iterdir())) == (130, call, [])


@pytest.mark.slow
def test_it_passes_on_two_hosts_whose_ids_are_swapped(two_phases, tmp_path):
    arguments = ["check", *flags("tiny_cpu", two_phases | {"mesh.fsdp": 4}, tmp_path / "run")]
    statuses, logs = pod(2, arguments, tmp_path)
    assert statuses == [0, 0] and not (tmp_path / "run").exists(), logs
    assert ["The check passed." in log for log in logs] == [False, True]
    assert "2 joined" in logs[1] and "4 x cpu" in logs[1]


@pytest.mark.slow
def test_a_folder_that_one_host_cannot_see_is_named(pretraining, tmp_path):
    statuses, logs = pod(2, ["check", *flags("tiny_cpu", pretraining, "relative")], tmp_path)
    assert statuses == [1, 1] and not list(tmp_path.glob("host*/relative")), logs
    assert "do not share the workdir" in " ".join(logs[1].split())


@pytest.mark.slow
def test_hosts_with_different_commands_are_named(tmp_path):
    for host in 0, 1:
        (home := tmp_path / f"host{host}").mkdir()
        lines = ["import bert_jax", "def get_config():", "  c = bert_jax.get_config('tiny_cpu')"]
        (home / "own.py").write_text("\n".join([*lines, f"  c.seed = {host}", "  return c"]))
    statuses, logs = pod(2, ["check", "--config=own.py", f"--workdir={tmp_path}/run"], tmp_path)
    assert statuses == [1, 1] and "config.seed is 0, and on host 0" in " ".join(logs[1].split())


@pytest.mark.slow
@pytest.mark.parametrize("absent", [0, 1])
def test_a_missing_host_is_named(pretraining, tmp_path, monkeypatch, absent):
    monkeypatch.setenv("BERT_JAX_JOIN_SECONDS", "2")
    arguments = ["check", *flags("tiny_cpu", pretraining, tmp_path / "run")]
    (status,), (log,) = pod(2, arguments, tmp_path, absent=[absent])
    assert status == 1 and "FAILED   hosts             A host is missing" in log, log
