"""Training for search: each loss against sentence-transformers, and one update on any devices."""

import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy
from pod import pod
from scipy.special import logsumexp
from support import (
    REFERENCE,
    assert_gradients_close,
    build_task,
    configure,
    flags,
    json_lines,
    logged,
    losses,
    phrases,
    write_beir,
    write_table,
)

import bert_jax
from bert_jax import UserError
from bert_jax.runtime import devices
from bert_jax.storage.lookup import open_source

MODEL = REFERENCE / "pretraining"
QUERIES, POSITIVES, FIRST, SECOND = np.reshape(phrases(32), (4, 8)).tolist()
TEACHER = np.random.default_rng(0).normal(0, 2, (8, 3)).round(2).tolist()
GRADES = [0, 0.25, 0.25, 1, 0.5, 0, 0.75, 1]
TRIPLES = {"query": QUERIES, "positive": POSITIVES, "negative_1": FIRST, "negative_2": SECOND}
# With these, the weights change by minus the gradient.
DESCENT = {
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 1,
    "optimizer.warmup": 0,
    "optimizer.weight_decay": 0,
    "optimizer.clip_norm": 0,
    "model.dropout": 0,
    "train.steps": 1,
    "train.batch_size": 8,
}


def table(file, columns):
    return write_table(file, [list(columns), *map(list, zip(*columns.values(), strict=True))])


def peer(jobs, scratch):
    if not (python := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has sentence-transformers")
    (scratch / "jobs.json").write_text(json.dumps(jobs, default=str))
    script = pathlib.Path(__file__).with_name("peer_search.py")
    return json.loads(subprocess.check_output([python, script, scratch / "jobs.json"]))


def change(before, after):
    one, other = (open_source(each).read_params() for each in (before, after))
    parts = [name for name in other if name != "pooler" or "classifier" in other]
    return {name: jax.tree.map(np.subtract, one[name], other[name]) for name in parts}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """A folder of sentence-transformers with two poolings, a Dense layer and prompts."""
    folder = tmp_path_factory.mktemp("embedder") / "model"
    bert_jax.export(MODEL, folder, encoder_only=True)
    places = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_N"}
    files = {
        "modules": [
            {"idx": i, "name": str(i), "type": f"sentence_transformers.models.{k}", "path": v}
            for i, (k, v) in enumerate(places.items())
        ],
        "config_sentence_transformers": {"prompts": {"query": "q ", "document": "d c "}},
        "sentence_bert_config": {"max_seq_length": 16},
        "1_Pooling/config": {
            "word_embedding_dimension": 16,
            "pooling_mode": ["max", "mean"],
            "include_prompt": False,
        },
        "2_Dense/config": {"in_features": 32, "out_features": 12},
    }
    for name, values in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(values))
    draw = np.random.default_rng(0).normal
    weights = {"linear.weight": draw(0, 0.2, (12, 32)), "linear.bias": draw(0, 0.2, 12)}
    weights = {name: x.astype("f4") for name, x in weights.items()}
    safetensors.numpy.save_file(weights, folder / "2_Dense/model.safetensors")
    return folder


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    keys = {"init": MODEL, "data.train": table(folder / "t.jsonl", TRIPLES), "train.steps": 2}
    keys["data.max_length"] = 17  # An even number for the two texts, which are then cut alike.
    bert_jax.run(configure("reranker", keys | {"optimizer.learning_rate": 0.05}), folder / "run")
    bert_jax.export(folder / "run", folder / "model")
    return folder / "model"


@pytest.mark.slow
def test_each_loss_and_its_gradient_are_those_of_sentence_transformers(
    embedder, reranker, tmp_path
):
    texts, scored = list(TRIPLES.values()), {"query": QUERIES, "passage": FIRST, "score": GRADES}
    taught, prompts = TRIPLES | {"scores": TEACHER}, {"prompts": ["q ", "d c "]}
    lists = [QUERIES, list(zip(*texts[1:], strict=True))]
    cases = [
        ("in_batch", TRIPLES, {}, texts, [0] * 8, prompts),
        (
            "in_batch",
            TRIPLES,
            {"model.matryoshka": "8,4"},
            texts,
            [0] * 8,
            prompts | {"widths": [12, 8, 4]},
        ),
        ("cosent", scored, {}, [QUERIES, FIRST], GRADES, prompts),
        ("kl", taught, {}, texts, TEACHER, prompts),
        ("margin_mse", taught, {"objective.distillation": "margin_mse"}, texts, TEACHER, prompts),
        ("pointwise", scored, {}, [QUERIES, FIRST], GRADES, {}),
        ("listwise", taught, {"objective.loss": "listwise"}, lists, TEACHER, {}),
        ("listwise", TRIPLES, {"objective.loss": "listwise"}, lists, [[99.0, 0, 0]] * 8, {}),
    ]
    jobs = [
        {"do": "descend", "loss": loss, "columns": columns, "labels": labels, **more}
        | {"folder": embedder if more else reranker, "output": tmp_path / f"theirs{i}"}
        for i, (loss, _, _, columns, labels, more) in enumerate(cases)
    ]
    for i, (job, case, loss) in enumerate(zip(jobs, cases, peer(jobs, tmp_path), strict=True)):
        keys = {"init": job["folder"], "data.train": table(tmp_path / f"{i}.jsonl", case[1])}
        task, run = "embedding" if case[-1] else "reranker", tmp_path / f"ours{i}"
        keys |= {"data.dev_share": 0} | (
            {"objective.loss": "pointwise"} if task == "reranker" else {}
        )
        bert_jax.run(configure(task, DESCENT | keys | case[2]), run)
        assert logged(run)[0]["loss"] == pytest.approx(loss, rel=1e-4), job["loss"]
        ours, theirs = change(job["folder"], run), change(job["folder"], job["output"])
        if job["loss"] == "listwise":  # Softmax cancels it.
            del ours["classifier"]["bias"], theirs["classifier"]["bias"]
        assert_gradients_close(ours, theirs, 3e-3)


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_exports_give_our_vectors_and_scores_in_sentence_transformers(embedder, reranker, tmp_path):
    data = {"data.train": table(tmp_path / "t.jsonl", TRIPLES), "train.steps": 1}
    own = {"model.pooling": "cls", "model.query_prompt": "a: ", "data.max_length": 12}
    runs = {"dense": {"init": embedder, "model.matryoshka": 8}, "plain": {"init": MODEL} | own}
    texts, pairs = {"queries": QUERIES, "documents": FIRST}, [[QUERIES[0], x] for x in FIRST]
    jobs = [{"do": "rank", "folder": reranker, "pairs": pairs}]
    jobs += [
        {"do": "encode", "folder": tmp_path / f"{n}_export", "width": 8, **texts} for n in runs
    ]
    for name, keys in runs.items():
        bert_jax.run(configure("embedding", data | keys), tmp_path / name)
        bert_jax.export(tmp_path / name, tmp_path / f"{name}_export")
    assert bert_jax.load(tmp_path / "dense_export").head.widths == (8,)

    logits, *encoded = peer(jobs, tmp_path)
    ranked = bert_jax.load(reranker.with_name("run")).rank(QUERIES[0], FIRST)
    assert [x.score for x in ranked] == pytest.approx([logits[x.index] for x in ranked], abs=1e-4)
    for name, theirs in zip(runs, encoded, strict=True):
        bert = bert_jax.load(tmp_path / name)
        for prompt, key in ("query", "queries"), ("document", "documents"):
            ours = bert.embed(texts[key], prompt=prompt, dimensions=8)
            np.testing.assert_allclose(ours, theirs[key], atol=1e-4)
        for found, scores in zip(
            bert.search(QUERIES, FIRST, dimensions=8, passage_length=0),
            theirs["scores"],
            strict=True,
        ):
            assert [x.score for x in found] == pytest.approx(sorted(scores)[::-1], abs=1e-4)


def first_loss(keys, folder):
    task = build_task("embedding", keys | {"data.dev_share": 0}, folder)
    params = {"encoder": open_source(MODEL).read_params()["encoder"]}

    def loss(batch):
        total, count = task.batch_loss(params, task.apply(params, batch, None)[1], batch)[0]["loss"]
        return total / count

    return float(jax.jit(loss)(next(task.batches(0))))


def test_no_repeat_and_no_known_positive_is_a_negative(tmp_path):
    q, r, s, a, b, c, d = phrases(7)
    rows = [[q, a, b], [q, b, c], [r, a, None], [s, d, s], [s, d, q]]
    file = write_table(tmp_path / "t.csv", [["query", "positive", "negative"], *rows])
    vectors = dict(zip(phrases(7), bert_jax.load(MODEL).embed(phrases(7)), strict=True))
    vectors = {text: x / np.linalg.norm(x) for text, x in vectors.items()}
    negatives = {q: [c, d, s], r: [b, c, d, s, q], s: [a, b, c, q]}
    logits = [[20 * vectors[x] @ vectors[y] for y in (own, *negatives[x])] for x, own, _ in rows]
    wanted = np.mean([logsumexp(own) - own[0] for own in logits])
    keys = {"data.train": file, "train.batch_size": 5}
    assert first_loss(keys, tmp_path) == pytest.approx(wanted, rel=1e-4)


def test_a_batch_of_several_blocks_of_queries_has_the_whole_loss(tmp_path):
    queries, documents = np.reshape(phrases(600), (2, 300)).tolist()
    file = table(tmp_path / "t.csv", {"question": queries, "answer": documents})
    one, other = (bert_jax.load(MODEL).embed(x) for x in (queries, documents))
    one, other = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (one, other))
    wanted = np.mean(logsumexp(logits := 20 * one @ other.T, 1) - np.diag(logits))
    keys = {"data.train": file, "train.batch_size": 300}
    assert first_loss(keys, tmp_path) == pytest.approx(wanted, rel=1e-4)


@pytest.fixture(scope="module")
def with_dropout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dropout")
    keys = DESCENT | {"init": MODEL, "data.train": table(folder / "t.jsonl", TRIPLES)}
    keys |= {"model.dropout": 0.1, "train.steps": 2, "train.batch_size": 6, "log.every": 1}
    keys |= {"optimizer.learning_rate": 0.02, "checkpoint.every": 1, "checkpoint.keep": 2}
    bert_jax.run(configure("embedding", keys), folder / "run")
    return keys, folder / "run"


@pytest.mark.parametrize(("count", "chunks"), [(1, 1), (1, 4), (4, 4)])
@pytest.mark.slow
def test_the_update_is_the_same_on_any_devices_and_chunks(
    with_dropout, count, chunks, tmp_path, monkeypatch
):
    (keys, whole), make = with_dropout, devices.make_mesh
    monkeypatch.setattr(devices, "make_mesh", lambda fsdp: make(fsdp, jax.devices()[:count]))
    bert_jax.run(configure("embedding", keys | {"train.accumulation": chunks}), tmp_path)
    np.testing.assert_allclose(losses(tmp_path), losses(whole), rtol=1e-5)
    assert_gradients_close(change(MODEL, tmp_path), change(MODEL, whole), 3e-3)
    assert logged(tmp_path)[0]["examples"] == 6


@pytest.mark.slow
def test_the_update_is_the_same_on_two_processes(with_dropout, tmp_path):
    keys, whole = with_dropout
    arguments = flags("embedding", keys | {"train.accumulation": 2}, run := tmp_path / "run")
    statuses, logs = pod(2, arguments, tmp_path)
    assert statuses == [0, 0], logs
    assert_gradients_close(change(MODEL, run), change(MODEL, whole), 3e-3)


@pytest.mark.slow
def test_a_killed_run_resumes_exactly(with_dropout, tmp_path):
    keys, whole = with_dropout
    arguments = flags("embedding", keys, run := tmp_path / "run")
    script = pathlib.Path(__file__).with_name("host_process.py")
    cue = {"CUE": f"2 {signal.SIGKILL}"}
    cue["CUE_DELAY"] = "3"  # For the checkpoint of step 1, which is written in the background.
    killed = subprocess.run(
        [sys.executable, script, *arguments], env=os.environ | cue, cwd=tmp_path
    )
    assert killed.returncode == -signal.SIGKILL and not (run / "checkpoints" / "2").exists()
    bert_jax.run(configure("embedding", keys), run)
    assert losses(run) == losses(whole)
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(change(run, whole)))


def test_simcse_tells_two_dropouts_of_a_text_from_the_other_texts(tmp_path, messages):
    keys = {"init": MODEL, "train.steps": 30, "train.batch_size": 8, "log.every": 1}
    config = configure("embedding", keys | {"optimizer.learning_rate": 3e-3})
    bert_jax.run(config, tmp_path, train=QUERIES)
    values = [loss for _, loss in losses(tmp_path)]
    assert "The loss is SimCSE" in messages.text and np.mean(values[-5:]) < np.mean(values[:5]) / 2


@pytest.mark.slow
def test_a_model_and_its_reranker_train_and_are_scored_on_a_beir_folder(tmp_path):
    keys = {"init": MODEL, "data.dir": write_beir(tmp_path / "beir"), "train.steps": 2}
    keys |= {"train.batch_size": 4}
    own = {"model.matryoshka": 4, "eval.at_start": True}
    first = bert_jax.run(configure("embedding", keys | own), tmp_path / "one")
    before = bert_jax.run(configure("embedding", keys | {"mode": "eval"}), tmp_path / "before")
    assert first["test_at_start"]["ndcg_at_10"] == pytest.approx(before["test"]["ndcg_at_10"])
    assert {"ndcg_at_10_width_4", "bm25_mrr_at_10"} < first["dev"].keys() == first["test"].keys()
    for init, folder in ("", "one"), (tmp_path / "one", "other"):
        again = bert_jax.run(
            configure("embedding", {"mode": "eval", "init": init}), tmp_path / folder
        )
        assert again["test"] == pytest.approx(first["test"])

    keys |= {"data.first_stage": tmp_path / "one" / "*_run.trec", "data.candidates": 5}
    second = bert_jax.run(configure("reranker", keys), tmp_path / "two")["test"]
    assert second["first_stage_ndcg_at_10"] == pytest.approx(first["test"]["ndcg_at_10"])
    before, after = (
        [line.split()[2] for line in (tmp_path / run / "test_run.trec").open()][:12]
        for run in ("one", "two")
    )
    assert set(after[:5]) == set(before[:5]) and after[5:] == before[5:]
    corpus = {
        x["_id"]: f"{x['title']} {x['text']}" for x in json_lines(tmp_path / "beir/corpus.jsonl")
    }
    query = json_lines(tmp_path / "beir/queries.jsonl")[8]["text"]
    ranked = bert_jax.load(tmp_path / "two").rank(query, [corpus[x] for x in after[:5]])
    assert [x.index for x in ranked] == [0, 1, 2, 3, 4]


def test_held_out_queries_are_searched_among_all_documents(tmp_path):
    keys = {"data.train": table(tmp_path / "t.csv", TRIPLES), "data.dev_share": 0.25}
    task = build_task("embedding", keys | {"train.batch_size": 1}, tmp_path)
    scores = task.evaluations["dev"].score({}, {"outputs": np.eye(26, dtype="f4")})
    assert (task.steps, scores["queries"], scores["documents"]) == (6, 2, 24)


@pytest.mark.parametrize(
    ("task", "columns", "keys", "message"),
    [
        ("embedding", {"text": QUERIES}, {"model.dropout": 0}, "SimCSE needs dropout"),
        ("embedding", {"text": QUERIES}, {"data.dev_share": 0.2}, "cannot be scored"),
        ("embedding", TRIPLES, {"model.matryoshka": "8,17"}, "from 1 to 16"),
        ("embedding", TRIPLES, {"model.pooling": "sum"}, "model.pooling is 'sum'"),
        ("embedding", TRIPLES, {"objective.distillation": "margin_mse"}, "no teacher's scores"),
        ("embedding", TRIPLES, {"data.negatives": 2}, "use bert-jax mine"),
        ("embedding", TRIPLES, {"data.max_length": 65}, "only 64 positions"),
        ("reranker", {"query": QUERIES, "positive": FIRST}, {}, "Add negatives"),
        (
            "reranker",
            {"query": QUERIES, "text": FIRST, "score": range(8)},
            {},
            "line 4: the score 2",
        ),
    ],
)
def test_settings_that_do_not_fit_the_table_are_refused(task, columns, keys, message, tmp_path):
    with pytest.raises(UserError, match=message):
        build_task(task, {"data.train": table(tmp_path / "t.csv", columns)} | keys, tmp_path)


def test_a_new_prompt_leaves_those_of_other_names(embedder, tmp_path):
    model = shutil.copytree(embedder, tmp_path / "model")
    prompts = {"query": "q ", "passage": "p ", "topic": "t "}
    (model / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    keys = {"data.train": table(tmp_path / "t.csv", TRIPLES), "model.document_prompt": ""}
    pooling = build_task("embedding", keys, tmp_path, model).head.pooling
    assert [pooling.prompt(name) for name in ("query", "document", "topic")] == ["q ", "", "t "]
