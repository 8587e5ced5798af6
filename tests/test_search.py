"""Search itself: the metrics against trec_eval, exact search, reranking and mining."""

import json
import random
import re

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import REFERENCE, json_lines, phrases, write_beir, write_table

import bert_jax
from bert_jax import UserError, cli, paths
from bert_jax.io.datasets.pair_tables import read_pairs
from bert_jax.io.tables import File
from bert_jax.scoring import nearest, retrieval

MODEL = REFERENCE / "pretraining"


@settings(max_examples=30)
@given(st.integers(0, 10**6))
def test_the_metrics_are_those_of_trec_eval(seed):
    rng, ids = random.Random(seed), [f"d{i}" for i in range(150)]
    queries = ["a", "b", "c"]
    run = {
        q: {d: rng.randrange(9) / 4 for d in rng.sample(ids, rng.randint(1, 150))} for q in queries
    }
    qrels = {
        q: {d: rng.randint(-1, 3) for d in rng.sample(ids, rng.randint(1, 40))} for q in queries
    }
    names = "ndcg_cut_10", "recip_rank", "recall_100"
    read_back = pytrec_eval.parse_run(retrieval.run_lines(run))
    theirs = pytrec_eval.RelevanceEvaluator(qrels, set(names)).evaluate(read_back)
    each = np.array([[own[name] for name in names] for own in theirs.values()])
    each[:, 1] *= each[:, 1] >= 0.1
    ours = retrieval.retrieval_scores(run, qrels)
    assert list(ours.values()) == pytest.approx(100 * each.mean(0))


@pytest.mark.parametrize("kind", ["cosine", "dot", "euclidean", "manhattan"])
def test_search_in_blocks_is_exact(kind, monkeypatch):
    monkeypatch.setattr(nearest, "_QUERIES", 4)
    monkeypatch.setattr(nearest, "_DOCUMENTS", 8)
    queries, documents = np.split(np.random.default_rng(0).normal(size=(35, 5)), [6])
    distance = {"manhattan": "cityblock", "dot": lambda a, b: -a @ b}.get(kind, kind)
    wanted = (kind == "cosine") - cdist(queries, documents, distance)
    for count in 3, 40:
        indices, scores = nearest.nearest(queries, documents, count, kind)
        np.testing.assert_array_equal(indices, np.argsort(-wanted)[:, :count])
        np.testing.assert_allclose(scores, -np.sort(-wanted)[:, :count], atol=1e-5)


@pytest.fixture(scope="module")
def bert():
    return bert_jax.load(MODEL)


@pytest.fixture(scope="module")
def cross(tmp_path_factory):
    """A cross-encoder with one logit."""
    folder = tmp_path_factory.mktemp("cross")
    config = bert_jax.get_config("reranker")
    config.init, config.train.steps, config.optimizer.learning_rate = str(MODEL), 2, 0.05
    bert_jax.run(config, folder, train=[phrases(3)])
    return folder


@pytest.mark.slow
def test_the_command_searches_and_reranks_as_the_method_does(bert, cross, tmp_path, capsys):
    folder, reranker = write_beir(tmp_path / "beir"), bert_jax.load(cross)
    (tmp_path / "q.txt").write_text("a cat\n\nthe log\n")
    texts = [f"{x['title']} {x['text']}" for x in json_lines(folder / "corpus.jsonl")]
    arguments = ["search", str(MODEL), str(folder), str(tmp_path / "q.txt"), "--top-k=2"]
    assert cli.main([*arguments, f"--rerank={cross}", "--candidates=5"]) == 0
    line = json.loads(capsys.readouterr().out.splitlines()[1])
    near = bert.search(["the log"], texts, 5)[0]
    wanted = reranker.rank("the log", [x.text for x in near])[:2]
    assert (line["id"], [x["text"] for x in line["results"]]) == ("3", [x.text for x in wanted])
    ours = bert.search(["the log"], texts, 2, reranker, 5)[0]
    assert [(f"d{x.index}", x.text) for x in ours] == [
        (x["id"], x["text"]) for x in line["results"]
    ]

    assert cli.main([*arguments, f"--output={tmp_path / 'run.trec'}"]) == 0
    run = pytrec_eval.parse_run((tmp_path / "run.trec").open())
    assert run["3"] == pytest.approx({f"d{x.index}": x.score for x in near[:2]})
    with pytest.raises(UserError, match="is a cross-encoder"):
        reranker.search(["a"], texts)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet", ".xlsx"])
def test_mined_negatives_are_the_best_below_the_margin(bert, cross, suffix, tmp_path):
    queries, documents = phrases(20)[:5] * 2, phrases(20)[10:]
    rows = [["query", "positive"], *zip(queries, documents, strict=True)]
    pairs, mined = write_table(tmp_path / "pairs.csv", rows), tmp_path / f"mined{suffix}"
    flags = ["--negatives=2", "--margin=0.01", f"--teacher={cross}", f"--output={mined}"]
    assert cli.main(["mine", str(MODEL), str(pairs), *flags]) == 0
    cosines = 1 - cdist(bert.embed(queries), bert.embed(documents), "cosine")
    found = read_pairs([File(paths.absolute(mined))])
    for i, (row, own) in enumerate(zip(found.rows, cosines, strict=True)):
        allowed = [j for j in np.argsort(-own) if own[j] < 0.99 * own[i] and j % 5 != i % 5]
        assert row.fields == [queries[i], *(documents[j] for j in [i, *allowed[:2]])]
    assert {len(row.fields) for row in found.rows} > {4}
    ranked = bert_jax.load(cross).rank(queries[0], found.rows[0].fields[1:])
    assert sorted(found.scores[0])[::-1] == pytest.approx([x.score for x in ranked], abs=1e-4)


def test_bm25_mines_from_a_beir_folder(tmp_path):
    folder, mined = write_beir(tmp_path / "beir"), tmp_path / "mined.jsonl"
    assert cli.main(["mine", "bm25", str(folder), "--margin=none", f"--output={mined}"]) == 0
    texts = [f"{x['title']} {x['text']}" for x in json_lines(folder / "corpus.jsonl")]
    for query, positive, *negatives in map(dict.values, json_lines(mined)):
        words = set(query.split()) - {"the", "a", "on", "by"}
        matches = {text for text in texts if words & set(text.split())} - {positive}
        found = set(filter(None, negatives))
        assert found <= matches and len(found) == min(3, len(matches))


def test_a_query_with_many_positives_gets_none_of_them(tmp_path):
    rows = [["cat", f"cat {i} " + "dog " * (i % 7)] for i in range(100)]
    rows += [["log", f"cat log {i} " + "mat " * 9] for i in range(5)]
    pairs = write_table(tmp_path / "pairs.csv", [["query", "positive"], *rows])
    assert cli.main(["mine", "bm25", str(pairs), f"--output={tmp_path}/out.jsonl"]) == 0
    for line in json_lines(tmp_path / "out.jsonl")[:100]:
        assert all(line[f"negative_{n}"].startswith("cat log") for n in (1, 2, 3))


def test_what_mine_writes_to_csv_reads_back_unchanged_and_is_no_formula(tmp_path):
    texts = ["-cat one", "@cat two", "=cat three", "'=cat four", "'cat five"]
    pairs = write_table(
        tmp_path / "a.jsonl",
        [["query", "positive"], *([f"+cat {i}", x] for i, x in enumerate(texts))],
    )
    read = []
    for name in "out.csv", "out.jsonl":
        assert (
            cli.main(["mine", "bm25", str(pairs), "--margin=none", f"--output={tmp_path / name}"])
            == 0
        )
        read.append(
            [row.fields for row in read_pairs([File(paths.absolute(tmp_path / name))]).rows]
        )
    assert read[0] == read[1] and [fields[1] for fields in read[0]] == texts
    assert not re.search(r"(^|,)[-+=@]", (tmp_path / "out.csv").read_text(), re.M)


def test_a_positive_with_a_title_or_in_another_spelling_is_not_mined_as_a_negative(tmp_path):
    pairs = write_table(tmp_path / "pairs.csv", [["query", "positive"], ["cat", "the cat sat"]])
    rows = [["title", "text"], ["Pets", "the cat sat"], ["Pets", "a cat"], ["The", "CAT  sat"]]
    flags = [f"--documents={write_table(tmp_path / 'all.csv', rows)}", "--margin=none"]
    assert cli.main(["mine", "bm25", str(pairs), *flags, f"--output={tmp_path}/out.jsonl"]) == 0
    assert list(json_lines(tmp_path / "out.jsonl")[0].values())[2:] == ["Pets a cat"]


@pytest.mark.slow
@pytest.mark.usefixtures("hub")
def test_minilm_gets_its_published_score_on_stsb(real_data, tmp_path):
    config = bert_jax.get_config("embedding")
    config.mode, config.init = "eval", "sentence-transformers/all-MiniLM-L6-v2"
    config.data.test = str(real_data / "stsb" / "stsb-en-test.csv")
    assert bert_jax.run(config, tmp_path)["test"]["spearman"] == pytest.approx(82.03, abs=0.01)
