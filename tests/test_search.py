"""Search itself: the metrics against trec_eval, exact search, saved vectors, mining and files."""

import json
import random

import numpy as np
import pytest
import pytrec_eval
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import REFERENCE, json_lines, phrases, write_beir, write_table

import bert_jax
from bert_jax import UserError, cli, paths
from bert_jax.io.datasets import beir
from bert_jax.io.datasets.pairs import read_pairs
from bert_jax.io.tables import File
from bert_jax.scoring import nearest, retrieval
from bert_jax.scoring.bm25 import BM25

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


def test_bm25_stems_and_reads_scripts_without_spaces():
    index = BM25(["Running dogs", "the cat", "北京大学", "किताब पढ़ो"], "en")
    indices, scores = index.search(["a dog runs", "大学", "किताब", "the zebra"], 1)
    assert indices[:3, 0].tolist() == [0, 2, 3] and (scores[:, 0] > 0).tolist() == [1, 1, 1, 0]
    with pytest.raises(UserError, match="no stemmer for the language 'xx'"):
        BM25(["a"], "xx")


@pytest.fixture(scope="module")
def bert():
    return bert_jax.load(MODEL)


def test_saved_vectors_are_used_again_by_their_own_model_alone(bert, tmp_path):
    queries, documents, saved = phrases(3, 1), phrases(9), tmp_path / "vectors"
    found = bert.search(queries, documents, 4, vectors=saved)
    cosines = 1 - cdist(bert.embed(queries), bert.embed(documents), "cosine")
    assert [[x.index for x in own] for own in found] == np.argsort(-cosines)[:, :4].tolist()
    np.save(saved / "vectors.npy", np.load(saved / "vectors.npy")[::-1])
    assert bert.search(queries, documents, 4, vectors=saved)[0][0].index == 8 - found[0][0].index
    with pytest.raises(UserError, match="saved by another model, .*pretraining"):
        bert_jax.load(REFERENCE / "tagger").search(queries, documents, vectors=saved)
    with pytest.raises(UserError, match="of other documents"):
        bert.search(queries, documents[::-1], vectors=saved)
    (saved / "vectors.npy").write_bytes((saved / "vectors.npy").read_bytes()[:-9])
    with pytest.raises(UserError, match="vectors.npy is damaged"):
        bert.search(queries, documents, vectors=saved)
    assert (bert.search([], documents), bert.search(queries, [])) == ([], [[], [], []])


@pytest.fixture(scope="module")
def cross(tmp_path_factory):
    """A cross-encoder with one logit."""
    folder = tmp_path_factory.mktemp("cross")
    config = bert_jax.get_config("reranker")
    config.init, config.train.steps, config.optimizer.learning_rate = str(MODEL), 2, 0.05
    bert_jax.run(config, folder, train=[phrases(3)])
    return folder


def test_the_verb_searches_and_reranks_as_the_method_does(bert, cross, tmp_path, capsys):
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
        titled = tuple(f" {text}" for text in documents[i % 5 :: 5])
        allowed = [j for j in allowed if not documents[j].endswith(titled)]
        assert row.fields == [queries[i], *(documents[j] for j in [i, *allowed[:2]])]
    assert {len(row.fields) for row in found.rows} > {4}
    ranked = bert_jax.load(cross).rank(queries[0], found.rows[0].fields[1:])
    assert sorted(found.scores[0])[::-1] == pytest.approx([x.score for x in ranked], abs=1e-4)


def test_bm25_mines_from_a_beir_folder(tmp_path):
    folder, mined = write_beir(tmp_path / "beir"), tmp_path / "mined.jsonl"
    assert cli.main(["mine", "bm25", str(folder), "--margin=none", f"--output={mined}"]) == 0
    assert [len(set(list(line.values())[1:])) for line in json_lines(mined)] == [4] * 4


@pytest.mark.parametrize(
    ("name", "text", "kind", "fields"),
    [
        ("t.csv", "Title\n\nQuery;Positive;Negative 1\r\na;b;c\r\n", "positives", ["a", "b", "c"]),
        ("t.jsonl", '{"query": "a", "pos": ["b"], "neg": ["c", "d"]}', "positives", list("abcd")),
        ("t.csv", "anchor,positive,negatives\na,b,\"['c', 'd']\"", "positives", list("abcd")),
        ("t.csv", "query,positive,negative\na,b,[1]", "positives", ["a", "b", "[1]"]),
        ("t.tsv", "sentence1\tsentence2\tscore\na\tb\t0,5", "scored", ["a", "b"]),
        ("t.csv", "a,b,2.5\nc,d,1", "scored", ["a", "b"]),
        ("t.txt", "a, b\n\nc", "single", ["a, b"]),
        ("t.csv", "id,text\n1,a", "single", ["a"]),
    ],
)
def test_the_columns_say_what_kind_a_table_is(name, text, kind, fields, tmp_path):
    (tmp_path / name).write_text(text)
    pairs = read_pairs([File(paths.absolute(tmp_path / name))])
    assert (pairs.kind, pairs.rows[0].fields) == (kind, fields)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("text,label\na,1", "fit no loss"),
        ("left,right\na,b", "fit no loss"),
        ("premise,hypothesis,label\na,b,neutral", "line 2: the score 'neutral' is not a number"),
        ("query,positive\na,b\nc,", "line 3: the document is empty"),
        ("query,positive,negative,score\na,b,c,1", "line 2: has 2 documents"),
    ],
)
def test_a_table_that_fits_no_loss_is_refused(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_pairs([File(paths.absolute(tmp_path / "t.csv"))])


@pytest.mark.parametrize(
    ("file", "line", "message", "is_refused"),
    [
        ("qrels/test.tsv", "q8\td99\t1", "line 6: the document id 'd99' is unknown", True),
        ("qrels/test.tsv", "q99\td1\t1", "line 6: the query id 'q99' is unknown", True),
        ("qrels/test.tsv", "q8\td8\t0", "line 6: .* repeated with another relevance", True),
        ("qrels/test.tsv", "q8\td1\t0.5", "line 6: the relevance '0.5'", True),
        (
            "corpus.jsonl",
            '{"_id": "d1", "text": "a"}',
            "line 13: .*'d1' is repeated from line 2",
            True,
        ),
        ("queries.jsonl", '{"_id": "q1", "text": "a"}', "query id 'q1' is repeated", True),
        ("corpus.jsonl", '{"_id": "x", "text": " "}', "line 13: the document 'x' is empty", False),
        ("queries.jsonl", '{"_id": "x", "text": "a"}', "query 'x' has no judgement", False),
        ("qrels/test.tsv", "q1\td1\t0", "query 'q1' has no relevant document", False),
    ],
)
def test_a_fault_in_a_beir_folder_is_named(file, line, message, is_refused, tmp_path, messages):
    with (write_beir(tmp_path) / file).open("a") as stream:
        stream.write(f"{line}\n")
    folder = beir.Folder(paths.absolute(tmp_path))
    if is_refused:
        with pytest.raises(UserError, match=message):
            folder.split("test")
    else:
        assert len(folder.split("test").queries) >= 4 and message in messages.text


def test_judgements_are_also_read_as_trec_writes_them(tmp_path):
    wanted = beir.Folder(paths.absolute(write_beir(tmp_path))).split("test")
    lines = (f"{q} 0 {d} {x}\n" for q, own in wanted.judgements.items() for d, x in own.items())
    (tmp_path / "qrels" / "test.tsv").write_text("".join(lines))
    assert beir.Folder(paths.absolute(tmp_path)).split("test") == wanted


def test_documents_are_not_read_from_a_column_of_questions(tmp_path):
    file = File(paths.absolute(write_table(tmp_path / "t.csv", [["question", "answer"], "qa"])))
    assert [beir.read_texts(file, what) for what in ("query", "document")] == [
        {"2": "q"},
        {"2": "a"},
    ]


def test_a_positive_with_a_title_is_not_mined_as_a_negative(tmp_path):
    pairs = write_table(tmp_path / "pairs.csv", [["query", "positive"], ["cat", "the cat sat"]])
    rows = [["title", "text"], ["Pets", "the cat sat"], ["Pets", "a dog"]]
    flags = [f"--documents={write_table(tmp_path / 'all.csv', rows)}", "--margin=none"]
    assert cli.main(["mine", "bm25", str(pairs), *flags, f"--output={tmp_path}/out.jsonl"]) == 0
    assert list(json_lines(tmp_path / "out.jsonl")[0].values())[2:] == ["Pets a dog"]


@pytest.mark.slow
@pytest.mark.usefixtures("hub")
def test_minilm_gets_its_published_score_on_stsb(real_data, tmp_path):
    config = bert_jax.get_config("embedding")
    config.mode, config.init = "eval", "sentence-transformers/all-MiniLM-L6-v2"
    config.data.test = str(real_data / "stsb" / "stsb-en-test.csv")
    assert bert_jax.run(config, tmp_path)["test"]["spearman"] == pytest.approx(82.03, abs=0.01)
