"""Several folders of records, mixed as they are read."""

import json
import random
import shutil
import signal

import numpy as np
import pytest
from pod import pod
from support import WORDS, assert_trees_close, configure, flags, losses

import bert_jax
from bert_jax import UserError, cli, paths
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Recipe
from bert_jax.data import manifest, masking, mixing

WEB, OWN = ["the", "cat", "sat", "on", "mat"], ["a", "dog", "ran", "by", "log"]
SMALL = {"model.layers": 1, "model.width": 16, "train.batch_size": 8, "log.every": 1}
SMALL |= {"checkpoint.every": 4, "checkpoint.keep": 9, "eval.at_start": False, "eval.every": 0}
SMALL |= {"optimizer.schedule": "wsd", "optimizer.decay_share": 0.5, "optimizer.warmup_steps": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tokenizer):
    """Each has words of its own. The rows of `own` are much less full, and have more slots."""
    top, rng = tmp_path_factory.mktemp("mixture"), random.Random(0)
    for name, words, sizes, count in ("web", WEB, (150, 300), 40), ("own", OWN, (14, 16), 90):
        texts = (" ".join(rng.choices(words, k=rng.randint(*sizes))) for _ in range(count))
        (top / "text.jsonl").write_text("".join(f'{{"text": "{x}"}}\n' for x in texts))
        recipe = Recipe((128,), 1, 0.1, packed=name == "web", nsp=False, dedup=False)
        prepare([top / "text.jsonl"], tokenizer, top / name, recipe)
    return top / "web", top / "own"


@pytest.fixture(scope="module")
def read(folders, tokenizer):
    each = [(x.name, manifest.read_manifest(paths.absolute(x), tokenizer)) for x in folders]
    records = mixing.mixed(each, mixing.Weights())
    splits, shape = mixing.splits_of(records, 128), records.train[0].shape

    def read(weights, start, stop, rows=range(16), seed=0):
        return list(
            mixing.training_batches(splits, weights, shape, 16, seed, start, stop, np.array(rows))
        )

    return read


def test_the_shares_of_the_tokens_are_the_weights_before_the_decay_and_in_it(read, tokenizer):
    batches = [masking.unmask(x) for x in read(mixing.Weights((9, 1), (2, 3), 300), 0, 600)]
    own = [ids[0] for ids in tokenizer.piece_ids(["dog", "ran"])]
    for some, share in (batches[:300], 0.1), (batches[300:], 0.6):
        ids, real = (np.concatenate([x[key] for x in some]) for key in ("token_ids", "segment_ids"))
        is_own = np.isin(ids, own).any(1)
        assert (real[is_own] > 0).sum() / (real > 0).sum() == pytest.approx(share, rel=0.01)


def test_a_batch_depends_on_the_seed_and_the_step_alone(read):
    weights = mixing.Weights((1, 0), (1, 1), 7)
    whole = read(weights, 0, 40)
    assert_trees_close(read(weights, 23, 40), whole[23:], atol=0)
    half = [{key: values[8:] for key, values in batch.items()} for batch in whole[11:]]
    assert_trees_close(read(weights, 11, 40, range(8, 16)), half, atol=0)
    assert (read(weights, 0, 1, seed=1)[0]["token_ids"] != whole[0]["token_ids"]).any()


def test_no_row_of_a_source_is_passed_over(read):
    alone = [x["token_ids"] for x in read(mixing.Weights((0, 1)), 0, 60)]
    mixed = np.array([x["token_ids"] for x in read(mixing.Weights((1, 1)), 0, 60)])
    for place in range(16):
        own = [
            row.tolist()
            for row in mixed[:, place]
            if not row[-40:].any() and row.tolist() in np.concatenate(alone).tolist()
        ]
        assert len(own) > 30 and own == [batch[place].tolist() for batch in alone[: len(own)]]


@pytest.mark.slow
def test_a_branch_with_other_weights_for_the_decay_equals_a_planned_run(
    folders, tmp_path, messages
):
    def run(name, keys):
        return bert_jax.run(configure("tiny_cpu", SMALL | keys), tmp_path / name)["dev"]

    both = {"data.dir": ",".join(map(str, folders)), "train.steps": 16}
    both |= {"data.weights": (1, 0), "data.decay_weights": (1, 3)}
    dev = run("planned", both)
    assert dev["mask_loss/web"] != dev["mask_loss/own"] and "own: " in messages.text
    assert min(dev["mask_loss/web"], dev["mask_loss/own"]) < dev["mask_loss"]
    alone = {"init": tmp_path / "planned", "mode": "eval", "data.dir": folders[1]}
    assert run("alone", alone)["mask_loss"] == pytest.approx(dev["mask_loss/own"], rel=1e-5)

    run("first", {"data.dir": folders[0], "train.steps": 24})
    assert run("branch", both | {"resume_from": f"{tmp_path}/first@8"}) == pytest.approx(
        dev, rel=1e-5
    )
    assert_trees_close(losses(tmp_path / "branch")[-8:], losses(tmp_path / "planned")[-8:], 1e-5)

    other = {"data.dir": folders[1], "train.steps": 24, "resume_from": f"{tmp_path}/first@8"}
    assert run("other", other)["mask_loss"] > 0  # The jump in its loss is no divergence.

    before = losses(tmp_path / "planned")
    shutil.rmtree(tmp_path / "planned/checkpoints/16")
    assert run("planned", both) == dev and losses(tmp_path / "planned") == before
    with pytest.raises(UserError, match="data.decay_weights was"):
        run("planned", both | {"data.decay_weights": (1, 1)})
    with pytest.raises(UserError, match="other contents"):
        run("planned", both | {"data.dir": ",".join(map(str, folders[::-1]))})
    keys = [f"--config.data.dir={both['data.dir']}", "--config.data.weights=1,1"]
    assert cli.main(["plan", "--config=base_tpu", "--topology=v5e-8", *keys]) == 0


@pytest.mark.slow
def test_a_mixed_run_that_moves_from_two_processes_to_one_logs_the_same_losses(folders, tmp_path):
    keys = SMALL | {"data.dir": ",".join(map(str, folders)), "train.steps": 16}
    keys |= {"data.weights": (3, 1), "data.decay_weights": (1, 3)}
    arguments = flags("tiny_cpu", keys, tmp_path / "moved")
    statuses, logs = pod(2, arguments, tmp_path, CUE=f"10 {signal.SIGTERM}")
    assert statuses == [143, 143], logs
    for name in "moved", "whole":
        bert_jax.run(configure("tiny_cpu", keys), tmp_path / name)
    assert_trees_close(losses(tmp_path / "moved"), losses(tmp_path / "whole"), 1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data.weights": (1, 2, 3)}, "names 2 folder"),
        ({"data.weights": (0, 0)}, "not all 0"),
        ({"data.decay_weights": (1, 1), "optimizer.schedule": "linear"}, "schedule=wsd"),
        ({"data.dir": "{0},{0}"}, "two folders of one name"),
        ({"data.dir": "{0},{1}x"}, "There are no records in .*ownx"),
        ({"data.dir": "{0},{records}"}, "The lengths of the records"),
    ],
)
def test_a_mixture_that_cannot_be_followed_is_refused(folders, records, keys, message, tmp_path):
    named = keys.get("data.dir", "{0},{1}").format(*folders, records=records)
    with pytest.raises(UserError, match=message):
        bert_jax.run(configure("tiny_cpu", keys | {"data.dir": named}), tmp_path)


@pytest.mark.slow
def test_an_export_claims_the_length_that_its_checkpoint_was_trained_on(
    tmp_path, tokenizer, messages
):
    rng = random.Random(0)
    texts = [" ".join(rng.choices(WORDS, k=40)) for _ in range(300)]
    (text := tmp_path / "a.jsonl").write_text("".join(f'{{"text": "{x}"}}\n' for x in texts))
    keys = {"data.train": text, "data.vocab_size": 280, "data.row_lengths": (32, 1024)}
    keys |= {"train.phases": (0.5, 0.5), "train.phase_batches": (1, 0.125), "train.steps": 4}
    keys |= {"model.width": 16, "model.layers": 1, "model.max_positions": 1024}
    keys |= {"checkpoint.every": 2, "checkpoint.keep": 2}
    bert_jax.run(configure("modern:small", keys), run := tmp_path / "run")
    assert messages.text.rindex("only the first 512") < messages.text.index("Training ")
    bert_jax.export(f"{run}@2", tmp_path / "early")
    for folder, length in (run / "exports/4", 512), (tmp_path / "early", 32):
        assert json.loads((folder / "config.json").read_text())["max_position_embeddings"] == length
        assert (
            json.loads((folder / "tokenizer_config.json").read_text())["model_max_length"] == length
        )
    bert_jax.run(configure("modern:small", keys | {"resume_from": f"{run}@2"}), tmp_path / "branch")
    assert not list(tmp_path.glob("branch/records/*/*.tfrecord"))  # It reads those of the first.
