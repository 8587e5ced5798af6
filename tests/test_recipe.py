"""The efficient recipe: its records, its schedule and masks, resuming, branching and export."""

import collections
import json
import os
import pathlib
import shutil
import subprocess

import jax
import numpy as np
import pytest
from support import all_rows, assert_gradients_close, configure, initial_source, logged, losses

import bert_jax
from bert_jax import UserError, paths
from bert_jax.config import checked, flatten
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import manifest, masking
from bert_jax.heads.masked_lm import MaskedLMHead
from bert_jax.runtime import devices
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.pretraining import pretrain

# modern.py with all its phases, at a size for tests.
KEYS = {
    "model.layers": 2,
    "model.width": 16,
    "model.heads": 2,
    "model.mlp_width": 24,
    "data.vocab_size": 270,
    "data.final_mask_rate": 0.15,
    "data.row_lengths": "16,32,64",
    "data.dev_share": 0.1,
    "train.steps": 10,
    "train.phases": "0.6,0.2,0.2",
    "optimizer.decay_share": 0.4,
    "train.batch_size": 8,
    "train.phase_batches": "1,1,0.5",
    "train.accumulation": 1,
    "optimizer.warmup_steps": 2,
    "optimizer.learning_rate": 0.01,
    "log.every": 1,
    "checkpoint.keep_every": 1,
}
CAUSAL = {"train.causal_steps": 2}


@pytest.fixture(scope="module")
def planned(corpus, tmp_path_factory):
    """From raw text to a folder for transformers."""
    keys, folder = KEYS | {"data.train": corpus}, tmp_path_factory.mktemp("modern")
    bert_jax.run(configure("modern", keys), folder)
    return keys, folder


def test_shared_out_records_hold_each_token_once(corpus, tokenizer, tmp_path):
    def counted(split):
        ids = masking.unmask(all_rows(split))["token_ids"]
        return collections.Counter(ids[~np.isin(ids, (0, tokenizer.cls_id, tokenizer.sep_id))])

    for name, lengths, shares in ("one", (32,), ()), ("two", (32, 16), (1, 3)):
        recipe = Recipe(lengths, 1, held_out=0, nsp=False, length_shares=shares)
        prepare([corpus], tokenizer, tmp_path / name, recipe)
    (whole,), (short, long) = (
        map(counted, manifest.read_manifest(paths.absolute(tmp_path / name), tokenizer).train)
        for name in ("one", "two")
    )
    assert short + long == whole and long.total() / whole.total() == pytest.approx(0.25, abs=0.04)
    with pytest.raises(UserError, match="--length-shares is"):
        Recipe((16, 32), length_shares=(1,))


def test_the_masks_fall_with_the_learning_rate_and_the_held_out_ones_stay(records, tmp_path):
    keys = {"data.dir": records, "train.steps": 10, "optimizer.decay_share": 0.5}
    keys |= {"data.mask_rate": 0.5, "data.final_mask_rate": 0.1, "train.batch_size": 64}
    config = checked(configure("modern:small", keys))
    task = pretrain.build(config, source := initial_source(config), paths.absolute(tmp_path))

    def rate(batch):
        return batch["mlm_weights"].sum() / np.sum(batch["segment_ids"] > 0)

    batches = list(task.batches(0))
    assert list(map(rate, batches)) == pytest.approx([0.5] * 6 + [0.42, 0.34, 0.26, 0.18], abs=0.02)
    shown = np.take_along_axis(batches[0]["token_ids"], batches[0]["mlm_places"], 1)
    assert set(shown[batches[0]["mlm_weights"] > 0]) == {source.tokenizer.mask_id}
    assert rate(next(task.evaluations["dev"].batches())) == pytest.approx(0.15, abs=0.03)


@pytest.mark.slow
def test_the_rate_warms_up_holds_and_decays_through_the_phases(planned):
    lines = logged(planned[1])
    rates = [0, 0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert [100 * line["learning_rate"] for line in lines] == pytest.approx(rates)
    assert max(line["tokens"] for line in lines[:6]) <= 128 < lines[6]["tokens"]


@pytest.mark.parametrize(
    ("step", "count"), [(3, 4), (7, 4), (9, 4), pytest.param(3, 1, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_run_resumes_in_each_phase_and_on_other_devices(
    planned, step, count, tmp_path, monkeypatch
):
    (keys, whole), make = planned, devices.make_mesh
    run = shutil.copytree(whole, tmp_path / "run")
    for lost in "exports", *(f"checkpoints/{later}" for later in range(step + 1, 11)):
        shutil.rmtree(run / lost)
    monkeypatch.setattr(devices, "make_mesh", lambda fsdp: make(fsdp, jax.devices()[:count]))
    bert_jax.run(configure("modern", keys), run)
    np.testing.assert_allclose(losses(run), losses(whole), rtol=0 if count == 4 else 1e-4)
    ours, theirs = (open_source(each / "exports" / "10").read_params() for each in (run, whole))
    assert_gradients_close(ours, theirs, 0 if count == 4 else 1e-3)


@pytest.mark.slow
def test_a_decay_that_is_branched_equals_one_that_was_planned(planned, tmp_path, messages):
    keys, whole = planned
    bert_jax.run(configure("modern", keys | {"train.steps": 15}), tmp_path / "long")
    bert_jax.run(configure("modern", keys | {"resume_from": f"{tmp_path}/long@6"}), tmp_path / "a")
    assert losses(tmp_path / "a") == losses(whole)[6:] != losses(tmp_path / "long")[6:10]
    assert "decay begins" not in messages.text
    bert_jax.run(configure("modern", keys | {"resume_from": f"{tmp_path}/long@9"}), tmp_path / "b")
    assert "For a whole decay from here, set train.steps=15" in messages.text
    more = {"resume_from": f"{whole}@9", "train.steps": 15}
    bert_jax.run(configure("modern", keys | more), tmp_path / "c")
    assert "lies in the earlier run's decay" in messages.text


@pytest.mark.slow
def test_a_run_on_text_is_evaluated_again_at_its_own_length(corpus, tmp_path):
    keys = {"data.train": corpus, "data.vocab_size": 270, "data.max_length": 16, "train.steps": 1}
    trained = bert_jax.run(configure("modern:small", keys | {"model.width": 16}), tmp_path)
    assert bert_jax.run(configure("modern:small", {"mode": "eval"}), tmp_path) == trained


def test_the_export_gives_our_logits_in_transformers(planned):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    script, bert = pathlib.Path(__file__).with_name("peer_process.py"), bert_jax.load(planned[1])
    a, b = "The cat sat. " * 9, "猫 ran"  # Longer than a local layer's window.
    (theirs,) = json.loads(subprocess.check_output([peer, script, a, b, planned[1] / "exports/10"]))
    assert (theirs["problems"], theirs["ids"]) == ([], bert.tokenize(a, b).ids)
    head, states = MaskedLMHead(bert.config), bert.encode([(a, b)])[0][None]
    table = bert.params["encoder"]["tokens"]["embedding"]
    ours = head.apply({"params": bert.params["mlm"]}, states, table)
    assert len(theirs["ids"]) > 65
    np.testing.assert_allclose(ours.T.ravel(), theirs["logits"], atol=1e-4)


def test_rotary_heads_start_at_their_neighbours(records, tmp_path):
    keys = {"data.dir": records, "train.steps": 1, "optimizer.learning_rate": 0}
    bert_jax.run(configure("modern:small", keys | {"checkpoint.export": False}), tmp_path)
    bert = bert_jax.load(tmp_path)
    weights = bert.attention("abcdefghijklmnop").weights[0][:, 3:-3]
    ahead = weights.argmax(-1) - np.arange(3, 3 + weights.shape[1])
    assert np.median(ahead, 1).tolist() == [-1, 1]
    assert bert.params["encoder"]["layer_1"]["mlp_in"]["kernel"].std() == pytest.approx(0.053, 0.1)


@pytest.mark.parametrize(
    ("config", "given", "key", "value"),
    [
        ("modern", {"optimizer.warmup": 0.1}, "optimizer.warmup_steps", 0),
        ("modern", {"optimizer.warmup": 0}, "optimizer.warmup_steps", 0),
        ("modern", {"train.steps": 7}, "optimizer.warmup_steps", 1000),
        ("base_tpu", {"optimizer.warmup_steps": 7}, "optimizer.warmup_steps", 7),
        ("modern", {"train.epochs": 2}, "train.steps", 0),
        ("longer", {"train.epochs": 2}, "train.steps", 0),
    ],
)
def test_what_the_user_sets_overrides_the_other_key_of_a_pair(config, given, key, value):
    assert flatten(checked(configure(config, given)))[key] == value


def test_a_causal_start_predicts_next_tokens_unseen_and_then_the_runs_own_batches(
    records, tmp_path
):
    keys = {"data.dir": records, "train.steps": 6, "train.batch_size": 4, "model.width": 16}
    plain, causal = (
        pretrain.build(config, source := initial_source(config), paths.absolute(tmp_path))
        for config in (checked(configure("modern:small", keys | x)) for x in ({}, CAUSAL))
    )
    usual, batches = list(plain.batches(0)), list(causal.batches(0))
    assert [len(steps) for steps in causal.phases()] == [2, 4]
    jax.tree.map(np.testing.assert_array_equal, batches[2:], usual[2:])
    jax.tree.map(np.testing.assert_array_equal, next(causal.batches(1)), batches[1])

    batch = batches[0]
    ids, segments = masking.unmask(usual[0])["token_ids"], batch["segment_ids"]
    counted = batch["mlm_weights"] > 0
    assert (batch["token_ids"] == ids).all() and not counted[:, -1].any()
    assert (counted[:, :-1] == (segments[:, 1:] == segments[:, :-1]) & (segments[:, 1:] > 0)).all()
    assert (batch["mlm_labels"][:, :-1] == ids[:, 1:]).all()

    params = causal.model.init(jax.random.key(0), causal.sample)["params"]
    early = batch | {"mlm_weights": batch["mlm_weights"] * (np.arange(ids.shape[1]) < 3)}

    def loss(changed):
        other = np.where(np.arange(ids.shape[1]) == changed, source.tokenizer.mask_id, ids)
        return causal.apply(params, early | {"token_ids": other}, None)[0]["mlm_loss"][0]

    assert loss(3) == loss(-1) != loss(2)


def test_a_run_resumes_within_its_causal_start(planned, tmp_path):
    keys = planned[0] | CAUSAL
    bert_jax.run(configure("modern", keys), tmp_path / "whole")
    branch = keys | {"resume_from": f"{tmp_path / 'whole'}@1"}
    bert_jax.run(configure("modern", branch), tmp_path / "branch")
    assert losses(tmp_path / "branch")[-9:] == losses(tmp_path / "whole")[1:]
    assert losses(tmp_path / "whole")[0] != losses(planned[1])[0]
    with pytest.raises(UserError, match="must be under the 6 steps"):
        bert_jax.run(configure("modern", keys | {"train.causal_steps": 6}), tmp_path / "long")
