"""`pytorch_model.bin` is read as torch reads it, and nothing that it names is run."""

import io
import os
import pathlib
import pickle
import random
import shutil
import subprocess
import time
import tracemalloc
import zipfile

import pytest
from support import REFERENCE, assert_trees_close

from bert_jax import UserError, paths
from bert_jax.storage import torch_files
from bert_jax.storage.lookup import open_source
from bert_jax.storage.tensor_files import read_tensors, tensor_names

FILES = paths.absolute(REFERENCE / "pickled")
FORMS = "zip", "older", "protocol4"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "a.bin").write_bytes(content)
        tensor_names(file := paths.absolute(tmp_path / "a.bin"))
        return {name: tensor.copy() for name, tensor in read_tensors(file).items()}

    return read


def zipped(change=lambda pickled: pickled, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(FILES / "zip.bin") as old:
        members = {name: old.read(name) for name in old.namelist()}
    members["zip/data.pkl"] = change(members["zip/data.pkl"])
    with zipfile.ZipFile(stream := io.BytesIO(), "w", compression) as new:
        for name, content in members.items():
            new.writestr(name, content)
    return stream.getvalue()


def one_tensor(count=24, offset=0, shape=(24,), strides=(1,)):
    """A view of the first storage of zip.bin, which has 24 numbers."""

    def value(x):
        return pickle.dumps(x, 2)[2:-1]

    storage = b"(" + value("storage") + b"ctorch\nFloatStorage\n" + value("0") + value("cpu")
    view = value(offset) + value(shape) + value(strides)
    call = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + value(count) + b"tQ" + view + b"tR"
    return zipped(lambda _: b"\x80\x02}" + value("x") + call + b"s.")


@pytest.mark.parametrize("form", FORMS)
def test_tied_transposed_sliced_and_narrow_tensors_are_the_same_to_the_bit(form):
    found, known = (read_tensors(FILES / name) for name in (f"{form}.bin", "same.safetensors"))
    assert sorted(tensor_names(FILES / f"{form}.bin")) == sorted(known)
    for name, tensor in known.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tobytes() == tensor.tobytes(), name


@pytest.mark.slow
def test_a_model_with_the_old_names_is_the_same_whole_or_in_shards(tmp_path):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    script = pathlib.Path(__file__).with_name("peer_pickles.py")
    subprocess.run([peer, script, REFERENCE / "pretraining", tmp_path / "old"], check=True)
    known = open_source(REFERENCE / "pretraining")
    for form in "zip", "older", "shards":
        source = open_source(tmp_path / "old" / form)
        assert source.config == known.config
        assert_trees_close(source.read_params(), known.read_params(), atol=0)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_file_that_names_another_callable_is_refused_and_nothing_runs(read, tmp_path, protocol):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    pickled = pickle.dumps({"x": Maker()}, protocol)
    older = (FILES / "older.bin").read_bytes()
    for content in (
        zipped(lambda _: pickled),
        older[: older.index(b"\x80\x02ccollections")] + pickled,
    ):
        with pytest.raises(UserError, match="mkdir" if protocol else "opcode"):
            read(content)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (one_tensor(offset=1), "past the end of its storage"),
        (one_tensor(strides=(2,)), "past the end of its storage"),
        (one_tensor(offset=23, strides=(-1,)), "no count"),
        (one_tensor(count=2**40, shape=(2**40,)), "does not have"),
        (one_tensor(shape=(2**20, 2**20), strides=(0, 0)), "times the file's size"),
        (zipped(compression=zipfile.ZIP_DEFLATED), "compressed"),
        (zipped(lambda x: x + bytes(torch_files.MOST_PICKLE_BYTES)), "data.pkl has over"),
        (zipped(lambda _: pickle.dumps({"epoch": 3}, 2)), "epoch, of the type int"),
        (zipped(lambda _: pickle.dumps([], 2)), "a list in place of a state dict"),
        (zipped(lambda _: b"\x80\x02})" + b"2\x86" * 99 + b"Ns."), "opcode DUP"),
        (zipped(lambda _: b"\x80\x02})" + b"q\x00h\x00\x86" * 99 + b"Ns."), "a key is no text"),
        (zipped(lambda _: b"\x80\x02Nr\xff\xff\xff\xffX\xff\xff\xff\xff"), "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "no file of torch's"),
        (b"", "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_plain_tensors_is_refused_in_little_memory(read, content, message):
    assert read(one_tensor())["x"].shape == (24,)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=message):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", FORMS)
def test_a_truncated_file_is_refused(read, form):
    whole = (FILES / f"{form}.bin").read_bytes()
    for size in range(len(whole) - 1, 0, -37):
        with pytest.raises(UserError, match="damaged"):
            read(whole[:size])


def test_safetensors_come_first(tmp_path):
    folder = shutil.copytree(REFERENCE / "tagger", tmp_path / "both")
    (folder / "pytorch_model.bin").write_bytes(b"damaged")
    assert "tagger" in open_source(folder).read_params()


def test_a_changed_file_is_read_or_refused(read):
    """BERT_JAX_TEST_FUZZ_SECONDS goes on for so long."""
    rng, outcomes = random.Random(0), []
    end = time.monotonic() + float(os.environ.get("BERT_JAX_TEST_FUZZ_SECONDS", 0))
    wholes = [(FILES / f"{form}.bin").read_bytes() for form in FORMS]

    def changed(content):
        content = bytearray(content)
        for _ in range(rng.choice([1, 1, 2, 8])):
            at, other = rng.randrange(len(content)), rng.randrange(len(content))
            new = [rng.randbytes(1), b"\xff" * 4, b"", content[other : other + rng.randrange(40)]]
            piece = rng.choice([*new, bytes([rng.choice(b"()RQKJbest}]hq\x85\x86\x8aN")])])
            content[at : at + rng.choice([len(piece), len(piece), 0, 1])] = piece
        return bytes(content)

    while len(outcomes) < 600 or time.monotonic() < end:
        content = zipped(changed) if rng.random() < 0.5 else changed(rng.choice(wholes))
        try:
            outcomes.append(sum(x.nbytes for x in read(content).values()))
        except UserError:
            outcomes.append(None)
    print(f"{len(outcomes):,} files, of which {outcomes.count(None):,} were refused.")
    assert None in outcomes and 0 < max(filter(None, outcomes)) < 2**20
