"""`gs://` paths, against a local folder.

Each library is redirected where it would go to the network: TensorFlow's files, tf.data, and
Orbax's TensorStore. A path that reaches one of them mangled is not found in the folder.
"""

import functools
import json
import shutil
import socket

import jax
import openpyxl
import pytest
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils
from support import REFERENCE, WORDS, configure, flags, losses

import bert_jax
from bert_jax import paths
from bert_jax.checking import timing
from bert_jax.cli import main
from bert_jax.runtime import process
from bert_jax.runtime.process import tensorflow

BUCKET = "gs://no-such-bucket/"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    tf, (home, elsewhere) = tensorflow(), (tmp_path / "bucket", tmp_path / "cwd")
    home.mkdir(), elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)

    def local(value):
        if not (isinstance(value, str) and "gs:" in value):
            return value
        assert f"{value}/".startswith(BUCKET)
        return f"{home}/{value[len(BUCKET) :]}"

    class Files:
        def __getattr__(self, name):
            def call(*arguments, **options):
                assert name != "GFile" or "a" not in arguments[1], "A bucket cannot append."
                found = getattr(tf.io.gfile, name)(*map(local, arguments), **options)
                return [f.replace(f"{home}/", BUCKET) for f in found] if name == "glob" else found

            return call

    class Backend(type(backend.tf_backend)):
        gfile = property(lambda _: Files())

    remote = Backend()

    def backend_of(path):
        return remote if path._uri_scheme else backend.os_backend

    def dataset(real, files, **options):
        return real(tf.strings.regex_replace(files, "^gs://[^/]*/", f"{home}/"), **options)

    def refuse(*arguments):
        raise AssertionError(f"A connection was opened: {arguments}")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(gpath._GPath, "_backend", property(backend_of))
    monkeypatch.setattr(gpath, "_GCS_BACKENDS", {remote})  # It is the one to copy from a disk.
    monkeypatch.setattr(
        tf.data, "TFRecordDataset", functools.partial(dataset, tf.data.TFRecordDataset)
    )
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
    monkeypatch.setattr(
        gcs_utils, "get_kvstore_for_gcs", lambda path: {"driver": "file", "path": local(str(path))}
    )
    yield home
    assert list(elsewhere.iterdir()) == []  # Where "gs:/" would land as a relative path.


@pytest.mark.slow
def test_text_to_records_to_pretraining_to_finetuning_in_a_bucket(
    bucket, corpus, pretraining, trained, monkeypatch
):
    shutil.copytree(REFERENCE / "pretraining", bucket / "model")
    (bucket / "text" / "AA").mkdir(parents=True)
    shutil.copy(corpus, bucket / "text" / "AA")
    recipe = ["--max-length=32", "--dupe-factor=3", "--held-out=0.1", "--workers=1"]
    places = [f"{BUCKET}text/*/*.txt", f"--vocab={BUCKET}model", f"--output={BUCKET}records"]
    assert main(["prepare", *places, *recipe]) == 0

    monkeypatch.setenv("BERT_JAX_ROOT", BUCKET)
    config = configure("tiny_cpu", pretraining | {"data.dir": f"{BUCKET}records"})
    results, run = bert_jax.run(config), bucket / "runs" / "tiny_cpu"
    (run / "checkpoints" / "12" / "commit_success.txt").unlink()  # As a kill would leave it.
    assert bert_jax.run(config) == results == json.loads((trained / "results.json").read_text())
    assert losses(run) == losses(trained)
    assert len(list((run / "tensorboard").iterdir())) == 2
    assert sorted(step.name for step in (run / "checkpoints").iterdir()) == ["10", "12", "6"]

    (bucket / "table.csv").write_text(
        "".join(["text,label\n", *(f"{w},{w < 'm'}\n" for w in WORDS)])
    )
    settings = {"init": f"{BUCKET}runs/tiny_cpu@6", "data.train": f"{BUCKET}table.csv"}
    bert_jax.run(configure("classify", settings | {"train.steps": 1}))
    assert (bucket / "runs" / "classify" / "dev_predictions.jsonl").exists()
    assert main(["report", f"{BUCKET}runs", "--csv", f"{BUCKET}report.csv"]) == 0
    assert len((bucket / "report.csv").read_text().splitlines()) == 3
    assert bert_jax.load(f"{BUCKET}model").fill_mask("a [MASK]")


def test_a_glob_finds_objects_at_any_depth_below_a_folder_of_any_name(bucket):
    names = ["text [v2]/AA/deep/a.txt", "text [v2]/b.txt"]
    for name in *names, "text [v2]/AA/c.csv", "text v/d.txt":
        (bucket / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket / name).touch()
    found = paths.find_files(f"{BUCKET}text [v2]/**/*.txt")
    assert list(map(str, found)) == [BUCKET + name for name in names]


def test_predictions_go_to_a_spreadsheet_in_a_bucket(bucket):
    (bucket / "new.csv").write_text("text\na cat\na dog\n")
    model = str(REFERENCE / "distilled_classifier")
    assert main(["predict", model, f"{BUCKET}new.csv", f"--output={BUCKET}labelled.xlsx"]) == 0
    header, *rows = openpyxl.load_workbook(bucket / "labelled.xlsx").active.values
    assert len(header) > 1 and [row[0] for row in rows] == ["a cat", "a dog"]


@pytest.mark.slow
def test_a_check_saves_and_resumes_in_the_bucket_and_leaves_it_empty(
    bucket, pretraining, monkeypatch, capsys
):
    monkeypatch.setattr(timing, "_STEP_SECONDS", 0.01)
    exists = gpath._GPath.exists

    def as_an_object_admin(path):
        assert str(path) != BUCKET[:-1], "That role may not ask about the bucket itself."
        return exists(path)

    monkeypatch.setattr(gpath._GPath, "exists", as_an_object_admin)
    assert main(["check", *flags("tiny_cpu", pretraining, f"{BUCKET}runs/mine")]) == 0
    assert "It resumed in" in " ".join(capsys.readouterr().out.split())
    assert list(bucket.iterdir()) == []


@pytest.mark.parametrize("is_remote", [True, False])
def test_xlas_autotuner_is_not_given_a_cache_in_a_bucket(monkeypatch, is_remote):
    settings = {"jax_compilation_cache_dir": f"{BUCKET}cache" if is_remote else "/cache"}
    monkeypatch.setattr(type(jax.config), "values", property(lambda _: settings))
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    process.tune()
    assert settings.get("jax_persistent_cache_enable_xla_caches") == ("none" if is_remote else None)


def test_a_missing_object_is_named(bucket, pretraining):
    with pytest.raises(bert_jax.UserError, match=f"no records in {BUCKET}nothing"):
        bert_jax.run(
            configure("tiny_cpu", pretraining | {"data.dir": f"{BUCKET}nothing"}), f"{BUCKET}run"
        )
