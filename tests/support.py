"""Helpers that several test files use."""

import csv
import json
import pathlib
import random

import jax
import numpy as np
import openpyxl
import pyarrow.parquet
import pytest

import bert_jax
from bert_jax import paths
from bert_jax.config import Draft, override
from bert_jax.data import tfrecords
from bert_jax.data.packing import Example, lay_out
from bert_jax.families import FAMILIES
from bert_jax.heads.registry import HEADS
from bert_jax.model.config import BLOCKS
from bert_jax.planning.outline import stand_in_tokenizer
from bert_jax.runner import defaults
from bert_jax.runner.start import with_run_settings
from bert_jax.storage import checkpoints
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import expected_params
from bert_jax.tasks.registry import TASK_KINDS

REFERENCE = pathlib.Path(__file__).parent / "reference"
WORDS = ["cat", "dog", "sat", "ran", "the", "on", "a", "mat", "log", "by"]


def configure(spec, settings):
    config = bert_jax.get_config(spec)
    for key, value in settings.items():
        override(config, key, str(value))
    return config


def flags(spec, settings, workdir):
    keys = [f"--config.{key}={value}" for key, value in settings.items()]
    return [f"--config={spec}", f"--workdir={workdir}", *keys]


def initial_source(config, fallback=None):
    return TASK_KINDS[config.task].open_model(Draft(config), fallback)


def source_on_tpu(config):
    return with_run_settings(initial_source(config, stand_in_tokenizer(config)), config, "tpu")


def as_evaluated(scores):
    """Those that `mode=eval` gives for a split of training. The temperature is in the weights."""
    return pytest.approx({k: v for k, v in scores.items() if k != "temperature"}, abs=1e-5)


def saved(workdir):
    return checkpoints.saved_steps(paths.absolute(workdir / "checkpoints"))


def logged(workdir):
    return json_lines(workdir / "metrics.jsonl")


def losses(workdir):
    return [(line["step"], line["loss"]) for line in logged(workdir)]


def assert_trees_close(actual, desired, atol, rtol=0):
    assert jax.tree.structure(actual) == jax.tree.structure(desired)
    for (path, a), d in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(desired), strict=True
    ):
        np.testing.assert_allclose(a, d, atol=atol, rtol=rtol, err_msg=jax.tree_util.keystr(path))


def assert_gradients_close(actual, desired, share=1e-3):
    """Each tensor against its own size, since some are a thousand times smaller than others."""
    assert jax.tree.structure(actual) == jax.tree.structure(desired)
    for (path, a), d in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(desired), strict=True
    ):
        name = jax.tree_util.keystr(path)
        if not name.endswith("['key']['bias']"):  # Softmax cancels it, so it is all rounding.
            assert np.linalg.norm(
                np.subtract(np.asarray(a), np.asarray(d))
            ) <= share * np.linalg.norm(d), name


def random_params(model):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), expected_params(model))


def abstract(tree, shardings):
    def leaf(x, sharding):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    return jax.tree.map(leaf, tree, jax.tree.broadcast(shardings, tree))


def expected():
    """What transformers gave: see reference/make.py."""
    return np.load(REFERENCE / "expected.npz")


def reference_batch(rows):
    """The three reference examples in the given rows, with two predictions in each example."""
    known = expected()
    examples = [
        Example(ids[:length], first)
        for ids, length, first in zip(
            known["ids"], known["lengths"], known["first_lengths"], strict=True
        )
    ]
    batch = lay_out(examples, rows, 32, 3)
    ids, weights = batch["example_ids"], batch["example_weights"]
    return batch | {
        "mlm_places": (batch["cls_places"][..., None] + [1, 4]).reshape(len(rows), -1),
        "mlm_labels": known["labels"][:, [1, 4]][ids].reshape(len(rows), -1),
        "mlm_weights": np.repeat(weights, 2, axis=1),
        "nsp_labels": known["next_sentence_label"][ids],
    }


def all_rows(split):
    batches = list(tfrecords.read_in_order([s.path for s in split.shards], split.shape, 4096))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


def write_table(file, rows, **options):
    """In the format of the file's extension. The first row is the header."""
    if file.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(file)
    elif file.suffix == ".parquet":
        columns = dict(zip(rows[0], map(list, zip(*rows[1:], strict=True)), strict=True))
        pyarrow.parquet.write_table(pyarrow.table(columns, **options), file)
    elif file.suffix == ".jsonl":
        file.write_text(
            "".join(json.dumps(dict(zip(rows[0], x, strict=True))) + "\n" for x in rows[1:])
        )
    else:
        with open(file, "w", newline="", **{"encoding": "utf-8"} | options) as stream:
            csv.writer(stream, delimiter="\t" if file.suffix == ".tsv" else ",").writerows(rows)
    return file


def json_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def build_task(spec, settings, folder, source=REFERENCE / "pretraining"):
    """Reads the data as a run does, and trains nothing."""
    draft = Draft(configure(spec, {"data.max_length": 32} | settings))
    TASK_KINDS[draft.task].locate(draft)
    defaults.follow_model(draft, opened := open_source(source))
    defaults.follow_texts(draft, opened)
    return TASK_KINDS[draft.task].build(draft.locked(), opened, paths.absolute(folder))


# A model that learns a few dozen short texts by heart.
SMALL = {
    "vocab": REFERENCE / "pretraining",
    "model.layers": 1,
    "model.width": 64,
    "model.heads": 4,
    "model.dropout": 0,
    "data.max_length": 32,
    "train.steps": 150,
    "train.batch_size": 32,
    "optimizer.learning_rate": 2e-3,
    "eval.every": 1000,
}
# Each has a piece of its own, as real sentences do. Texts made of the same 20 letters trap a model
# this small in a local minimum for about half of all seeds, in transformers too.
DISTINCT = [*"abcdefghijklmnopqrstuvw", *(f"x{letter}" for letter in "abcdefghi")]


def phrases(count, seed=0):
    """Distinct texts of a few words."""
    rng, found = random.Random(seed), {}
    while len(found) < count:
        found[" ".join(rng.choices(WORDS, k=rng.randint(1, 5)))] = None
    return list(found)


def write_beir(folder, documents=12):
    """Each query is the start of its document. It has four queries in each split."""
    (folder / "qrels").mkdir(parents=True)
    texts = [f"{a} {b}" for a, b in zip(DISTINCT, phrases(documents), strict=False)]
    rows = [[f"d{i}", *text.split(" ", 1)] for i, text in enumerate(texts)]
    write_table(folder / "corpus.jsonl", [["_id", "title", "text"], *rows])
    rows = [[f"q{i}", " ".join(text.split()[:2])] for i, text in enumerate(texts[:12])]
    write_table(folder / "queries.jsonl", [["_id", "text"], *rows])
    for first, split in (0, "train"), (4, "dev"), (8, "test"):
        rows = [[f"q{i}", f"d{i}", 1 + i % 2] for i in range(first, first + 4)]
        write_table(folder / "qrels" / f"{split}.tsv", [["query-id", "corpus-id", "score"], *rows])
    return folder


def forget_registered():
    """Undoes what the files of docs/examples register, as a new process would."""
    for registry, name in (FAMILIES, "relative"), (HEADS, "interval"):
        registry.pop(name, None)
    for name in "lora", "relative", "nothing":
        BLOCKS.pop(name, None)
