"""TFDS's real builders, given small local files in place of their downloads."""

import json
import subprocess
import sys

import pytest
from etils import epath
from support import REFERENCE, configure

import bert_jax
from bert_jax import UserError, paths
from bert_jax.config import checked
from bert_jax.io.datasets.conll import read_tfds_conll
from bert_jax.io.datasets.squad import read_questions, read_tfds_questions
from bert_jax.io.datasets.tfds import tensorflow_datasets
from bert_jax.io.tables import File
from bert_jax.tasks import glue

pytestmark = pytest.mark.usefixtures("one_device")

# It needs a process of its own, because google-auth reads NO_GCE_CHECK at import.
ON_A_VM = """
import os, sys, types
from etils.epath import backend, gpath

attempts = []
def refuse(what):
    attempts.append(what)  # TFDS swallows some errors.
    raise AssertionError(what)

network = "socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto"
sys.addaudithook(lambda event, arguments: event in network and refuse(arguments))
# TensorFlow's bucket client does not use Python's sockets, so it is cut off where epath calls it.
gpath._GPath._backend = property(lambda p: refuse(p) if p._uri_scheme else backend.os_backend)
del os.environ["NO_GCE_CHECK"], os.environ["BERT_JAX_OFFLINE"]

from bert_jax.io.datasets import tfds

tfds.tensorflow()
environment = dict(os.environ)
assert [row["sentence"] for row in tfds.read_split("glue/cola", "validation")] == ["Good."]
assert dict(os.environ) == environment

from google.auth.compute_engine import _metadata

answer = types.SimpleNamespace(status=200, headers={"metadata-flavor": "Google"})
assert _metadata.is_on_gce(lambda **request: answer)
assert not attempts, attempts
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    tfds = tensorflow_datasets()

    def local(_, wanted):
        """A file stands for the URL that ends in its name, and the folder for any archive."""
        if isinstance(wanted, dict):
            return {key: local(_, url) for key, url in wanted.items()}
        named = [file for file in tmp_path.iterdir() if file.is_file() and file.name in wanted]
        return epath.Path(named[0] if named else tmp_path)

    for method in "download", "download_and_extract":
        monkeypatch.setattr(tfds.download.DownloadManager, method, local)

    def build(name, files):
        for file, content in files.items():
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text(content)
        tfds.builder(name).download_and_prepare()

    return build


def fields(splits):
    return {name: [row.fields for row in rows] for name, rows in splits.items()}


def test_mnli_is_the_same_from_tfds_as_from_its_files(build, tmp_path):
    def rows(stem, labelled):
        header = "index\tsentence1\tsentence2" + "\tgold_label" * labelled
        return "\n".join(
            [header, *(f'{i}\t"{stem} {i}\té' + "\tneutral" * labelled for i in range(9))]
        )

    stems = ["train", "dev_matched", "dev_mismatched", "test_matched", "test_mismatched"]
    build("glue/mnli", {f"MNLI/{stem}.tsv": rows(stem, "test" not in stem) for stem in stems})
    # TFDS has the diagnostic set at a shortened URL.
    build("glue/ax", {"2BOtOJ7": rows("ax", False), "diagnostic/diagnostic.tsv": rows("ax", False)})
    for mode in "train", "predict":
        from_files = glue.read_splits(configure("glue:mnli", {"mode": mode, "data.dir": tmp_path}))
        assert len(from_files) == 3
        assert fields(glue.read_splits(configure("glue:mnli", {"mode": mode}))) == fields(
            from_files
        )


@pytest.mark.slow
def test_sst2_trains_from_tfds(build, tmp_path):
    labelled = "sentence\tlabel\ngood\t1\nbad\t0\n"
    build(
        "glue/sst2",
        {
            "SST-2/train.tsv": labelled,
            "SST-2/dev.tsv": labelled,
            "SST-2/test.tsv": "index\tsentence\n0\ta\n",
        },
    )
    settings = {"init": REFERENCE / "pretraining", "data.max_length": 32, "train.steps": 1}
    from_tfds = bert_jax.run(configure("glue:sst2", settings), tmp_path / "a")
    assert from_tfds == bert_jax.run(
        configure("glue:sst2", settings | {"data.dir": tmp_path}), tmp_path / "b"
    )


def test_squad(build, tmp_path):
    qas = [
        {
            "id": "a",
            "question": "Who?",
            "is_impossible": False,
            "answers": [{"answer_start": 1, "text": "Zoë"}],
        },
        {"id": "b", "question": "Why?", "is_impossible": True, "answers": []},
    ]
    content = json.dumps({"data": [{"paragraphs": [{"context": " Zoë ran.", "qas": qas}]}]})
    build("squad/v2.0", {"train-v2.0.json": content, "dev-v2.0.json": content})
    found = (
        read_tfds_questions("v2.0", "validation"),
        read_questions([File(paths.absolute(tmp_path / "dev-v2.0.json"))]),
    )
    ours, theirs = ([vars(question) | {"origin": ""} for question in side] for side in found)
    assert ours == theirs


def test_conll(build):
    content = "-DOCSTART- -X- -X- O\n\nAl NNP B-NP B-PER\nran VBD B-VP O\n\n"
    build("conll2003", dict.fromkeys(["train.txt", "valid.txt", "test.txt"], content))
    for column, tags in (0, ["B-PER", "O"]), (2, ["NNP", "VBD"]):
        [[sentence]] = read_tfds_conll("dev", column)
        assert [row.fields for row in sentence] == [["Al", tags[0]], ["ran", tags[1]]]


def test_tfds_asks_no_server_and_leaves_a_vm_its_credentials(build):
    row, unlabelled = "source\t1\t\tGood.\n", "index\tsentence\n0\tA.\n"
    build("glue/cola", {"CoLA/train.tsv": row, "CoLA/dev.tsv": row, "CoLA/test.tsv": unlabelled})
    done = subprocess.run([sys.executable, "-c", ON_A_VM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_offline_nothing_is_downloaded_and_the_error_says_what_to_set():
    with pytest.raises(UserError, match="(?s)BERT_JAX_OFFLINE.*data.dir"):
        glue.read_splits(checked(configure("glue:rte", {})))
