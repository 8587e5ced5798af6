"""What shows how a run is going: probes, TensorBoard's hyperparameters, and trackers."""

import json
import pathlib
import struct

import numpy as np
import pytest
from support import configure, losses, phrases, write_table
from tensorboardX.proto import event_pb2, plugin_hparams_pb2

import bert_jax
from bert_jax import UserError
from bert_jax.tasks.pretraining.probes import mean_reciprocal_rank, ridge_accuracy

EXAMPLES = pathlib.Path(__file__).parent.parent / "docs" / "examples"


def test_the_probes_accuracy_is_that_of_fitting_again_without_each_row():
    rng = np.random.default_rng(0)
    classes = rng.integers(0, 3, 60)
    vectors = rng.normal(size=(60, 20)) + np.eye(20)[classes]
    features = (vectors - vectors.mean(0)) / vectors.std(0)
    right = []
    for row in range(60):
        x, y = np.delete(features, row, 0), np.eye(3)[np.delete(classes, row)]
        centred = x - x.mean(0)
        weights = np.linalg.solve(centred.T @ centred + 6 * np.eye(20), centred.T @ y)
        right.append(((features[row] - x.mean(0)) @ weights + y.mean(0)).argmax() == classes[row])
    assert 40 < ridge_accuracy(vectors, classes) == pytest.approx(100 * np.mean(right))


def test_a_model_that_gives_every_text_one_vector_ranks_last():
    vectors = np.random.default_rng(0).normal(size=(4, 8))
    assert mean_reciprocal_rank(np.vstack([vectors, vectors[::-1]]), np.arange(4)[::-1]) == 100
    assert mean_reciprocal_rank(np.ones((8, 8)), np.arange(4)) == 25


def test_probes_score_the_frozen_encoder_and_leave_training_alone(pretraining, trained, tmp_path):
    texts = phrases(40)
    rows = [[text, "cat" if "cat" in text else "other"] for text in texts]
    write_table(table := tmp_path / "t.csv", [["text", "label"], *rows, *rows])
    write_table(
        pairs := tmp_path / "p.csv", [["query", "positive"], *([x, f"{x}."] for x in texts)]
    )
    keys = pretraining | {"eval.probe": table, "eval.probe_pairs": pairs}
    results = bert_jax.run(configure("tiny_cpu", keys), run := tmp_path / "run")
    assert losses(run) == losses(trained)

    bert = bert_jax.load(run)
    vectors = np.array([states.mean(0) for states in bert.encode(texts + [f"{x}." for x in texts])])
    classes = np.array([label == "other" for _, label in rows], int)
    assert results["probe"]["accuracy"] == pytest.approx(ridge_accuracy(vectors[:40], classes))
    assert results["probe_pairs"]["mrr"] == pytest.approx(
        mean_reciprocal_rank(vectors, np.arange(40))
    )
    assert "probe/accuracy" in (run / "metrics.jsonl").read_text()

    write_table(table, [["text", "label"], *([x, i / 7] for i, x in enumerate(texts))])
    with pytest.raises(UserError, match="not numbers.\neval.probe takes"):
        bert_jax.run(configure("tiny_cpu", keys), tmp_path / "other")


def test_tensorboard_gets_the_settings(trained):
    data, found = next((trained / "tensorboard").iterdir()).read_bytes(), {}
    while data:  # A record is a length and its checksum, then the event and its checksum.
        (size,) = struct.unpack("<Q", data[:8])
        for value in event_pb2.Event.FromString(data[12 : 12 + size]).summary.value:
            if value.tag == "_hparams_/session_start_info":
                content = value.metadata.plugin_data.content
                found = plugin_hparams_pb2.HParamsPluginData.FromString(
                    content
                ).session_start_info.hparams
        data = data[16 + size :]
    config = json.loads((trained / "config.json").read_text())["config"]
    assert found["optimizer.learning_rate"].number_value == config["optimizer"]["learning_rate"]
    assert found["optimizer.name"].string_value == "adamw"


def tracked(example, pretraining, folder):
    config = configure("tiny_cpu", pretraining)
    on_log = bert_jax.get_config(str(EXAMPLES / example)).code.on_log
    bert_jax.run(config, folder, on_log=on_log)
    return losses(folder)


def test_the_example_logs_to_wandb(pretraining, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    wandb = pytest.importorskip("wandb")
    *_, (step, loss) = tracked("wandb_log.py", pretraining, tmp_path / "run")
    assert (wandb.run.summary["step"], wandb.run.summary["loss"]) == (step, loss)
    wandb.finish()


def test_the_example_logs_to_mlflow(pretraining, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    mlflow = pytest.importorskip("mlflow")
    logged = tracked("mlflow_log.py", pretraining, tmp_path / "run")
    run = mlflow.active_run().info.run_id
    mlflow.end_run()
    history = mlflow.MlflowClient().get_metric_history(run, "loss")
    assert sorted((x.step, x.value) for x in history) == logged
