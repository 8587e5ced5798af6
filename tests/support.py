"""Helpers that several test files use."""

import json
import pathlib

import jax
import numpy as np

import bert_jax
from bert_jax import paths
from bert_jax.config import override
from bert_jax.data import tfrecords
from bert_jax.data.packing import Example, lay_out
from bert_jax.storage import checkpoints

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


def saved(workdir):
    return checkpoints.saved_steps(paths.absolute(workdir / "checkpoints"))


def logged(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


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
