"""Four simulated devices, no cloud, and the small data that the tests share."""

import dataclasses
import gc
import os
import pathlib
import random
import tempfile
from importlib import metadata

# The models are so small that compiling them is nearly all of the time. XLA's older emitters take
# half as long over it, and later releases stop at a flag that names them.
_QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
_QUICK += " --xla_cpu_parallel_codegen_split_count=1"
if metadata.version("jaxlib").startswith("0.10."):
    _QUICK += " --xla_cpu_use_fusion_emitters=false"

# As `main` does: tracing makes millions of objects, and each collection would walk them all.
gc.set_threshold(200_000)

# These must be set before JAX, TensorFlow or TFDS is imported. Subprocesses inherit them.
_SCRATCH = tempfile.TemporaryDirectory(prefix="bert_jax_tests_")
os.environ.update(
    JAX_PLATFORMS="cpu",
    JAX_NUM_CPU_DEVICES="4",
    XLA_FLAGS=_QUICK,
    JAX_TRACEBACK_IN_LOCATIONS_LIMIT="0",
    JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    FLAX_PROFILE="false",
    # The workers of pytest-xdist inherit this, and so share what they compile.
    JAX_COMPILATION_CACHE_DIR=os.environ.setdefault("BERT_JAX_TEST_CACHE", f"{_SCRATCH.name}/xla"),
    TFDS_DATA_DIR=f"{_SCRATCH.name}/tfds",
    BERT_JAX_ROOT=_SCRATCH.name,
    BERT_JAX_OFFLINE="1",
    NO_GCE_CHECK="true",
    TPU_SKIP_MDS_QUERY="1",
)
if not os.environ.get("BERT_JAX_TEST_HUB"):
    os.environ["HF_HUB_OFFLINE"] = "1"

import hypothesis  # noqa: E402
import jax  # noqa: E402
import pytest  # noqa: E402
from support import REFERENCE, WORDS, configure  # noqa: E402

import bert_jax  # noqa: E402
from bert_jax.corpus.prepare import prepare  # noqa: E402
from bert_jax.corpus.recipe import Recipe  # noqa: E402
from bert_jax.heads.head import Head, Pooling  # noqa: E402
from bert_jax.runtime import process  # noqa: E402
from bert_jax.storage.export import export  # noqa: E402
from bert_jax.storage.locations import open_tokenizer  # noqa: E402
from bert_jax.storage.lookup import open_source  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("quick")
process.tune()


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not os.environ.get("BERT_JAX_TEST_SLOW"):
        pytest.skip("BERT_JAX_TEST_SLOW is not set")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("BERT_JAX_DATA"):
        pytest.skip("BERT_JAX_DATA does not name a folder of real data")
    return pathlib.Path(os.environ["BERT_JAX_DATA"])


@pytest.fixture(scope="session")
def hub():
    if not os.environ.get("BERT_JAX_TEST_HUB"):
        pytest.skip("BERT_JAX_TEST_HUB is not set, so released models are not downloaded")


@pytest.fixture
def messages(caplog):
    """The package's log, which does not pass to the root logger once a command has run."""
    import logging

    logger = logging.getLogger("bert_jax")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "bert_jax"):
        yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def tokenizer():
    """One piece for each letter."""
    return open_tokenizer(REFERENCE / "pretraining")


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    """A folder of sentence-transformers."""
    source, folder = open_source(REFERENCE / "pretraining"), tmp_path_factory.mktemp("embedder")
    head = Head(pooling=Pooling(normalize=True))
    export(dataclasses.replace(source, head=head), folder, encoder_only=True)
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    rng = random.Random(0)
    documents = [
        "\n".join(" ".join(rng.choices(WORDS, k=rng.randint(1, 3))) + "." for _ in range(8))
        for _ in range(40)
    ]
    file = tmp_path_factory.mktemp("corpus") / "text.txt"
    file.write_text("\n\n".join(documents) + "\n")
    return file


@pytest.fixture(scope="session")
def records(tmp_path_factory, corpus, tokenizer):
    folder = tmp_path_factory.mktemp("records")
    prepare([corpus], tokenizer, folder, Recipe((32,), dupe_factor=3, held_out=0.1))
    return folder


@pytest.fixture(scope="session")
def pretraining(records):
    """The settings of a short pre-training run, with dropout."""
    return {
        "data.dir": records,
        "model.layers": 1,
        "model.width": 16,
        "model.positions": "learned",
        "model.dropout": 0.1,
        "train.steps": 12,
        "train.batch_size": 8,
        "eval.at_start": False,
        "log.every": 1,
        "checkpoint.every": 2,
        "checkpoint.keep": 2,
        "checkpoint.keep_every": 6,
    }


@pytest.fixture(scope="session")
def two_phases(tmp_path_factory, pretraining, corpus, tokenizer):
    """The same run, with six steps on rows of 16 and six on rows of 32."""
    folder = tmp_path_factory.mktemp("two_lengths")
    prepare([corpus], tokenizer, folder, Recipe((16, 32), dupe_factor=1, held_out=0.1))
    return pretraining | {"data.dir": folder, "train.phases": (0.5, 0.5)}


@pytest.fixture(scope="module")
def one_device(trained):
    """For tests that are not about sharding, which then have less to compile.

    `trained` is made before it, and so is the same for every test.
    """
    first = jax.devices()[:1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "devices", lambda *_: first)
        patch.setattr(jax, "device_count", lambda *_: 1)
        patch.setenv("JAX_NUM_CPU_DEVICES", "1")
        yield


@pytest.fixture(scope="session")
def trained(tmp_path_factory, pretraining):
    """The workdir of that run. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("trained")
    bert_jax.run(configure("tiny_cpu", pretraining), folder)
    return folder
