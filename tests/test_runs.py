"""Whole runs: what they leave behind, how they resume, and how they refuse."""

import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import tensorstore
from support import REFERENCE, assert_trees_close, configure, flags, logged, losses, saved
from tensorboardX.proto.event_pb2 import Event

import bert_jax
from bert_jax import paths
from bert_jax.corpus.embedded import python_documents
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data.pretraining import Reader
from bert_jax.main import main
from bert_jax.runtime.process import tensorflow
from bert_jax.storage import checkpoints
from bert_jax.storage.lookup import open_source
from bert_jax.training import progress


def weights(source):
    return open_source(source).read_params()


def start(arguments, **environment):
    command = [sys.executable, "-m", "bert_jax.main", *arguments]
    return subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    )


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "copy")


def test_a_workdir_describes_itself(trained):
    assert saved(trained) == [6, 10, 12]
    assert [step for step, _ in losses(trained)] == list(range(1, 13))
    results = json.loads((trained / "results.json").read_text())["dev"]
    assert {"mlm_loss", "mlm_accuracy", "nsp_loss", "nsp_accuracy"} < set(results)
    assert logged(trained)[-1]["dev/mlm_loss"] == results["mlm_loss"]
    assert json.loads((trained / "config.json").read_text())["config"]["train"]["steps"] == 12
    stored = tensorflow().data.TFRecordDataset(
        [str(f) for f in (trained / "tensorboard").iterdir()]
    )
    events = [Event.FromString(record) for record in stored.as_numpy_iterator()]
    plotted = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "loss"]
    assert plotted == losses(trained)


@pytest.mark.slow
def test_a_run_killed_during_a_save_logs_the_same_losses(pretraining, trained, tmp_path):
    process = start(flags("tiny_cpu", pretraining, tmp_path))
    while not any((tmp_path / "checkpoints").glob("[68].*tmp*")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)
    process.kill()
    process.communicate()
    assert saved(tmp_path)[-1] < 12
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    bert_jax.run(configure("tiny_cpu", pretraining), tmp_path)
    assert losses(tmp_path) == losses(trained)
    assert_trees_close(weights(tmp_path), weights(trained), atol=0)


@pytest.mark.slow
def test_sigterm_saves_and_the_run_resumes_on_one_device(
    pretraining, trained, tmp_path, monkeypatch
):
    advance = progress.Progress.advance

    def signal_at_step_3(self, step, *rest):
        if step == 3:
            signal.raise_signal(signal.SIGTERM)
        advance(self, step, *rest)

    monkeypatch.setattr(progress.Progress, "advance", signal_at_step_3)
    monkeypatch.chdir(tmp_path)
    assert main(flags("tiny_cpu", pretraining | {"mesh.fsdp": 4}, "relative")) == 143
    assert saved(tmp_path / "relative") == [2, 4]
    resumed = start(
        flags("tiny_cpu", pretraining | {"train.accumulation": 2}, "relative"),
        JAX_NUM_CPU_DEVICES="1",
    )
    assert "Resuming at step 4" in resumed.communicate()[1]
    assert dict(losses(tmp_path / "relative")) == pytest.approx(dict(losses(trained)), rel=1e-5)


@pytest.mark.parametrize("numbers", [(signal.SIGTERM, signal.SIGHUP), (signal.SIGHUP,)], ids=str)
def test_a_shutdown_that_also_closes_the_terminal_saves(
    pretraining, tmp_path, monkeypatch, numbers
):
    advance = progress.Progress.advance

    class Closed(io.StringIO):
        def write(self, _):
            raise OSError(errno.EIO, "Input/output error")

    def shut_down_at_step_2(self, step, *rest):
        if step == 2:
            monkeypatch.setattr(sys, "stderr", Closed())
            for number in numbers:
                signal.raise_signal(number)
        advance(self, step, *rest)

    monkeypatch.setattr(progress.Progress, "advance", shut_down_at_step_2)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    status = main(flags("tiny_cpu", pretraining | {"checkpoint.every": 0}, tmp_path))
    signal.signal(signal.SIGHUP, before)
    assert (status, saved(tmp_path)) == (128 + numbers[0], [3])


def test_a_finished_run_changes_nothing_and_can_be_evaluated(pretraining, trained, copy):
    before = json.loads((trained / "results.json").read_text())
    assert bert_jax.run(configure("tiny_cpu", pretraining), copy) == before
    assert bert_jax.run(configure("tiny_cpu", pretraining | {"mode": "eval"}), copy) == before
    assert (losses(copy), saved(copy)) == (losses(trained), saved(trained))


def test_the_hints_for_making_records_do_not_bind_a_run(pretraining, trained, copy):
    hints = {"data.usual_vocab": "another", "data.usual_flags": "--max-length 64"}
    results = bert_jax.run(configure("tiny_cpu", pretraining | hints), copy)
    assert results == json.loads((trained / "results.json").read_text())


def test_a_run_goes_on_for_more_steps_after_its_records_moved(pretraining, records, copy, tmp_path):
    moved = shutil.copytree(records, tmp_path / "moved")
    bert_jax.run(configure("tiny_cpu", pretraining | {"train.steps": 14, "data.dir": moved}), copy)
    assert saved(copy) == [6, 12, 14]


@pytest.mark.slow
def test_one_command_runs_both_phases(pretraining, corpus, tokenizer, tmp_path):
    prepare([corpus], tokenizer, tmp_path / "records", Recipe((16, 48), 1, 0.1))
    settings = pretraining | {
        "data.dir": tmp_path / "records",
        "train.steps": 10,
        "checkpoint.keep_every": 9,
    }
    results = bert_jax.run(configure("large_tpu", settings), tmp_path / "run")
    assert list(results) == ["dev", "dev_16"]
    assert [line["tokens"] > 8 * 16 for line in logged(tmp_path / "run")] == [False] * 9 + [True]
    whole = losses(tmp_path / "run")
    shutil.rmtree(tmp_path / "run" / "checkpoints" / "10")
    bert_jax.run(configure("large_tpu", settings), tmp_path / "run")
    assert losses(tmp_path / "run") == whole


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer.learning_rat": 1}, "Did you mean optimizer.learning_rate"),
        ({"train.steps": "many"}, "train.steps is 'many'. It must be a whole number"),
        ({"train.batch_size": 0}, "train.batch_size is 0"),
        ({"model.positions": "round"}, "must be one of: learned, rotary, alibi"),
        ({"data.dev": "nowhere.tfrecord"}, "No file found at"),
        ({"init": "./nowhere"}, "nowhere does not exist"),
        ({"train.batch_size": 6}, "does not divide by 4 device(s)"),
        ({"mesh.fsdp": 3}, "mesh.fsdp is 3"),
        ({"model.heads": 5}, "does not divide into 5 heads"),
        ({"model.max_positions": 16}, "rows of 32"),
        ({"lowercase": False}, "another vocabulary or casing"),
        ({"mode": "eval"}, "needs weights"),
    ],
)
def test_a_mistake_ends_with_a_message(pretraining, tmp_path, capsys, changes, message):
    assert main(flags("tiny_cpu", pretraining | changes, tmp_path)) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["base_gpu", "configs/base_tpu.py", "large_tpu.py"])
def test_the_papers_configs_say_how_to_make_records(name, capsys):
    config = bert_jax.get_config(name)
    recipe = config.train.steps, config.train.batch_size, config.optimizer.learning_rate
    assert (*recipe, config.train.phases) == (10**6, 256, 1e-4, (0.9, 0.1))
    assert main([f"--config={name}"]) == 1
    assert "bert-jax prepare TEXT..." in capsys.readouterr().err


def test_another_run_is_refused_by_key_and_nothing_is_lost(
    pretraining, trained, copy, corpus, tokenizer, capsys
):
    prepare([corpus], tokenizer, copy.parent / "other", Recipe((32,), 1))
    for changes, message in [
        ({"seed": 5}, "seed was 0, is now 5"),
        ({"data.dir": copy.parent / "other"}, "has other contents"),
        ({"train.steps": 4}, "is at step 12"),
    ]:
        assert main(flags("tiny_cpu", pretraining | changes, copy)) == 1
        assert message in capsys.readouterr().err
    assert main(flags("glue:sst2", {}, copy)) == 1
    assert "task was 'pretrain'" in capsys.readouterr().err
    for name in "config.json", "results.json", "metrics.jsonl":
        assert (copy / name).read_text() == (trained / name).read_text()
    assert saved(copy) == saved(trained)


def test_a_folder_that_is_busy_or_holds_a_model_is_refused(pretraining, tmp_path, capsys):
    with paths.exclusive(paths.absolute(tmp_path)):
        assert main(flags("tiny_cpu", pretraining, tmp_path)) == 1
    assert "Another process" in capsys.readouterr().err
    assert (
        main(flags("tiny_cpu", pretraining, shutil.copytree(REFERENCE / "tagger", tmp_path / "m")))
        == 1
    )
    assert "would overwrite its config.json" in capsys.readouterr().err


def test_a_background_save_that_fails_ends_the_run(pretraining, tmp_path, capsys):
    def full_disk(source, target, *args, **keywords):
        if str(target).endswith("checkpoints/4"):
            raise OSError(28, "No space left on device")
        return rename(source, target, *args, **keywords)

    rename = os.rename
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "rename", full_disk)
        assert main(flags("tiny_cpu", pretraining, tmp_path)) == 1
    assert "Saving a checkpoint" in capsys.readouterr().err
    assert saved(tmp_path) == [2]


def flip_a_weight(step):
    """Changes one number, and leaves a checkpoint that Orbax reads without complaint."""
    stored = {"driver": "ocdbt", "base": f"file://{step}/params", "path": "mlm.bias"}
    bias = tensorstore.open({"driver": "zarr3", "kvstore": stored}).result()
    bias[3] = 7.0


def empty_the_moments(step):
    for file in (step / "moments").rglob("d/*"):
        file.write_bytes(b"")


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_weight,
        empty_the_moments,
        lambda step: (step / "_CHECKPOINT_METADATA").write_text("{"),
    ],
)
def test_a_damaged_newest_checkpoint_falls_back(pretraining, trained, copy, messages, damage):
    damage(copy / "checkpoints" / "12")
    bert_jax.run(configure("tiny_cpu", pretraining), copy)
    assert "checkpoints/12 cannot be read" in messages.text
    assert "Falling back to step 10" in messages.text
    assert len(list(copy.glob("damaged_checkpoints/12-*/params"))) == 1
    assert losses(copy) == losses(trained)
    assert_trees_close(weights(copy), weights(trained), atol=0)


def test_a_run_with_no_whole_checkpoint_is_left_as_it_is(pretraining, copy, capsys):
    for step in saved(copy):
        empty_the_moments(copy / "checkpoints" / str(step))
    assert main(flags("tiny_cpu", pretraining, copy)) == 1
    assert "checkpoints/12 cannot be read" in capsys.readouterr().err
    assert saved(copy) == [6, 10, 12]


@pytest.mark.slow
def test_the_log_has_utilisation_and_input_wait_and_a_signal_starts_a_profile(
    pretraining, tmp_path, monkeypatch
):
    advance, read = progress.Progress.advance, Reader.training

    def signal_at_step_1(self, step, *rest):
        if step == 1:
            signal.raise_signal(signal.SIGUSR1)
        advance(self, step, *rest)

    def late_at_step_12(*arguments):
        for step, batch in enumerate(read(*arguments), 1):
            while step == 12 and len(logged(tmp_path)) < 10:
                time.sleep(0.01)
            time.sleep(0.3 * (step == 12))
            yield batch

    monkeypatch.setattr(progress.Progress, "advance", signal_at_step_1)
    monkeypatch.setattr(Reader, "training", late_at_step_12)
    monkeypatch.setattr("bert_jax.runtime.hardware.peak_flops", lambda _: 1e11)
    bert_jax.run(configure("tiny_cpu", pretraining | {"checkpoint.every": 0}), tmp_path)
    lines = logged(tmp_path)
    assert all(line["mfu"] > 0 for line in lines)
    assert lines[10]["input_wait"] > lines[3]["input_wait"]  # A step is logged a step late.
    assert len(list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))) == 1


@pytest.mark.slow
def test_a_profile_starts_at_the_step_that_is_asked_for(pretraining, tmp_path, monkeypatch):
    start_trace, logged_before = progress.jax.profiler.start_trace, []

    def noting(folder):
        logged_before.append(len(logged(tmp_path)))
        start_trace(folder)

    monkeypatch.setattr(progress.jax.profiler, "start_trace", noting)
    bert_jax.run(configure("tiny_cpu", pretraining | {"log.profile_at": 11}), tmp_path)
    (trace,) = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert logged_before == [10] and b"train_step" in trace.read_bytes()


def test_a_checkpoint_that_only_some_hosts_read_is_not_taken_for_damaged(
    pretraining, copy, monkeypatch
):
    empty_the_moments(copy / "checkpoints" / "12")
    monkeypatch.setattr(checkpoints.hosts, "count", lambda _: 1)  # Another host has read it.
    with pytest.raises(bert_jax.UserError, match="It is whole, since some hosts read it"):
        bert_jax.run(configure("tiny_cpu", pretraining), copy)
    assert saved(copy) == [6, 10, 12]


@pytest.mark.slow
def test_a_terminal_gets_a_bar(pretraining, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bert_jax.run(configure("tiny_cpu", pretraining), tmp_path)
    last = [line for line in capsys.readouterr().err.split("\r") if "12/12" in line][-1]
    assert all(part in last for part in ("100%|", "loss", "tokens/s", "left"))


@pytest.mark.slow
def test_the_embedded_default_runs_from_text_to_filled_masks(tmp_path, capsys, monkeypatch):
    some = list(zip(range(150), python_documents(), strict=False))
    monkeypatch.setattr("bert_jax.corpus.embedded.python_documents", lambda: (d for _, d in some))
    monkeypatch.setenv("BERT_JAX_ROOT", str(tmp_path))
    assert (
        main(["--config.train.steps", "3", "--config.model.width=16", "--config.model.layers=1"])
        == 0
    )
    out = capsys.readouterr().out
    assert all(
        part in out for part in ("before training", "alibi", "[MASK] called", "bert_jax prepare")
    )
    results = json.loads((tmp_path / "runs/tiny_cpu/results.json").read_text())["dev_at_start"]
    # The output bias starts as the unigram model, so these two are computed apart and must agree.
    assert results["mask_loss"] == pytest.approx(results["unigram_loss"], abs=0.03)
