"""Several real processes on loopback, with real collectives."""

import itertools
import json
import signal

import numpy as np
import pytest
from pod import pod
from support import (
    REFERENCE,
    WORDS,
    assert_trees_close,
    configure,
    flags,
    initial_source,
    logged,
    losses,
    saved,
)

import bert_jax
from bert_jax import UserError, cli, paths
from bert_jax.config import checked
from bert_jax.runtime import hosts
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.pretraining import pretrain


@pytest.mark.slow
def test_a_run_is_stopped_and_resumed_on_several_hosts_and_then_on_one(
    pretraining, trained, tmp_path
):
    run = tmp_path / "run"
    for count, step, fsdp in (4, 2, 4), (2, 6, 2):
        settings = {"mesh.fsdp": fsdp}
        arguments = flags("tiny_cpu", pretraining | settings | {"checkpoint.every": 0}, run)
        statuses, logs = pod(count, arguments, tmp_path, CUE=f"{step} {signal.SIGTERM}")
        assert statuses == [143] * count, logs
        assert step <= saved(run)[-1] <= step + 2
        assert all(f"Saved step {saved(run)[-1]} and stopped" in log for log in logs)
        assert sum("Resuming at step" in log for log in logs) == (step > 2)
        assert sum("tokens/s" in log for log in logs) == 1
    # Only the first host has looked at the shards.
    assert [file.parent.name for file in tmp_path.glob("host*/checked")] == ["host1"]
    stopped = saved(run)[-1]
    results = bert_jax.run(configure("tiny_cpu", pretraining), run)

    config = checked(configure("tiny_cpu", pretraining | {"data.redraw_masks": True}))
    task = pretrain.build(config, initial_source(config), paths.absolute(tmp_path))
    unbroken = [batch["token_ids"] for batch in itertools.islice(task.batches(0), stopped)]
    notes = [json.loads(x) for f in tmp_path.glob("host*/rows") for x in f.read_text().splitlines()]
    seen = [row for _, _, rows in sorted(notes) for row in rows]
    assert seen == np.concatenate(unbroken).tolist()
    assert dict(losses(run)) == pytest.approx(dict(losses(trained)), rel=1e-5)
    assert results["dev"] == pytest.approx(
        json.loads((trained / "results.json").read_text())["dev"], rel=1e-5
    )
    assert_trees_close(*(open_source(each).read_params() for each in (run, trained)), atol=1e-4)


@pytest.mark.slow
def test_large_tpu_passes_its_check_and_goes_through_faults_and_phases_on_real_text(
    real_data, tmp_path
):
    text = [real_data / "pretrain" / name for name in ("wikipedia/AA/wiki_00", "books/11-0.txt")]
    vocab, records = real_data / "formats" / "tfrecord" / "vocab.txt", tmp_path / "records"
    own = [f"--vocab={vocab}", f"--output={records}", "--dupe-factor=1", "--workers=1"]
    assert cli.main(["prepare", *map(str, text), *own]) == 0
    settings = {"data.dir": records, "model.layers": 2, "model.width": 32, "log.every": 1}
    settings |= {"train.steps": 20, "train.batch_size": 8, "checkpoint.every": 4}
    settings |= {"optimizer.learning_rate": 1e-3}
    arguments = flags("large_tpu", settings, run := tmp_path / "run")
    statuses, logs = pod(2, ["check", *arguments], tmp_path, devices=8)
    assert statuses == [0, 0] and "length 512 speed" in logs[1] and not run.exists(), logs
    shutdown = f"5 {signal.SIGTERM} {signal.SIGHUP}"
    statuses, logs = pod(2, arguments, tmp_path, devices=8, CUE=shutdown)
    assert statuses == [143, 143] and saved(run)[-1] in (5, 6, 7), logs
    statuses, logs = pod(2, arguments, tmp_path, devices=8, FAILED_READ=5)
    assert statuses[0] and statuses[1] == 1 and "503 from the bucket" in logs[1], logs
    statuses, logs = pod(2, arguments, tmp_path, devices=8)
    assert statuses == [0, 0] and "on 8 x cpu" in logs[1] and "spiked" not in logs[1], logs
    assert [line["tokens"] > 8 * 128 for line in logged(run)] == [False] * 18 + [True] * 2
    bert_jax.run(configure("large_tpu", settings), tmp_path / "unbroken")
    assert dict(losses(run)) == pytest.approx(dict(losses(tmp_path / "unbroken")), rel=1e-4)


@pytest.mark.slow
def test_two_hosts_fine_tune_and_predict_as_one(tmp_path):
    rows = [f"{a} {b},{a < b}" for a, b in itertools.product(WORDS[:6], WORDS[3:])]
    (tmp_path / "table.csv").write_text("\n".join(["text,label", *rows]))
    settings = {
        "init": REFERENCE / "pretraining",
        "data.train": tmp_path / "table.csv",
        "data.dev_share": 0.3,
        "data.max_length": 16,
        "train.batch_size": 7,
        "train.epochs": 2,
        "optimizer.learning_rate": 1e-3,
    }
    statuses, logs = pod(2, flags("classify", settings, tmp_path / "two"), tmp_path)
    assert statuses == [0, 0], logs
    alone = bert_jax.run(configure("classify", settings), tmp_path / "one")
    together = json.loads((tmp_path / "two" / "results.json").read_text())
    assert together["dev"] == pytest.approx(alone["dev"], rel=1e-4)
    one, two = (
        [
            json.loads(x)["score"]
            for x in (tmp_path / n / "dev_predictions.jsonl").read_text().splitlines()
        ]
        for n in ("one", "two")
    )
    assert two == pytest.approx(one, abs=1e-5)


@pytest.mark.slow
def test_two_hosts_adapt_a_workdir_to_raw_text(trained, corpus, tmp_path):
    settings = {"init": trained, "data.train": corpus, "data.max_length": 32, "train.steps": 2}
    statuses, logs = pod(2, flags("adapt", settings, tmp_path / "two"), tmp_path)
    assert statuses == [0, 0], logs
    bert_jax.run(configure("adapt", settings), tmp_path / "one")
    assert dict(losses(tmp_path / "two")) == pytest.approx(dict(losses(tmp_path / "one")), rel=1e-5)


@pytest.mark.slow
def test_hosts_leave_a_diverged_run_together_and_with_its_status(pretraining, tmp_path):
    ruin = {"optimizer.learning_rate": 1e38, "optimizer.warmup": 0.2, "checkpoint.every": 1}
    statuses, logs = pod(2, flags("tiny_cpu", pretraining | ruin, tmp_path / "run"), tmp_path)
    assert statuses == [3, 3], logs
    assert all(f"resume_from={tmp_path / 'run'}@1" in log for log in logs)
    assert saved(tmp_path / "run") == [1]


@pytest.mark.slow
def test_when_a_host_dies_the_other_ends(pretraining, tmp_path):
    arguments = flags("tiny_cpu", pretraining, tmp_path / "run")
    statuses, logs = pod(2, arguments, tmp_path, CUE=f"6 {signal.SIGKILL}")
    assert statuses[1] == -signal.SIGKILL and statuses[0] != 0, logs
    assert saved(tmp_path / "run")[-1] in (2, 4)


@pytest.mark.slow
def test_a_workdir_that_is_not_shared_is_refused_at_the_start(pretraining, tmp_path):
    statuses, logs = pod(2, flags("tiny_cpu", pretraining, "relative"), tmp_path)
    assert statuses == [1, 1]
    assert all("do not share the workdir" in log and "Traceback" not in log for log in logs)


SRUN = {"SLURM_STEP_NODELIST": "n[1-2]", "SLURM_NTASKS": "2"}


@pytest.mark.parametrize(
    ("environment", "chips", "arguments"),
    [
        ({}, 0, None),
        ({"TPU_NAME": "from a shell profile"}, 0, None),
        ({}, 4, {}),
        ({"TPU_PROCESS_ADDRESSES": "local"}, 4, None),  # As on Kaggle.
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, 4, None),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, 4, {}),
        ({"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, 4, {}),
        ({"JAX_PLATFORMS": "cpu"}, 4, None),
        ({"BERT_JAX_DISTRIBUTED": "0"} | SRUN, 4, None),
        (SRUN, 0, {"cluster_detection_method": "slurm"}),
        ({"SLURM_NTASKS": "2"}, 0, None),
        (SRUN | {"SLURM_NTASKS": "1"}, 0, None),
    ],
)
def test_hosts_join_only_on_a_tpu_vm_or_under_srun(monkeypatch, environment, chips, arguments):
    monkeypatch.setattr(
        hosts.hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (chips, None)
    )
    assert hosts.cluster(environment) == arguments


def test_a_tpu_without_a_metadata_server_runs_alone_unless_other_hosts_are_named(monkeypatch):
    calls = []

    def initialize(**options):
        calls.append(options)
        raise ConnectionError("no such server")

    monkeypatch.setattr(hosts, "cluster", lambda _: {})
    monkeypatch.setattr(hosts.jax.distributed, "initialize", initialize)
    hosts.start()
    assert len(calls) == 1
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    with pytest.raises(UserError, match="The other hosts were not found: no such server"):
        hosts.start()


def test_half_of_the_settings_by_hand_are_refused():
    with pytest.raises(UserError, match="Set all of JAX_COORDINATOR_ADDRESS"):
        hosts.cluster({"JAX_NUM_PROCESSES": "2"})
