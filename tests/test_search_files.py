"""The files of a search, in the layouts that other tools write: read right, or refused by name."""

import json
import math

import pytest
from support import REFERENCE, configure, write_beir, write_table

import bert_jax
from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.io.datasets import beir, documents, pair_tables
from bert_jax.io.datasets.pair_tables import read_pairs
from bert_jax.io.tables import File

pytestmark = pytest.mark.usefixtures("one_device")


def saved(folder, name, text):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(text if isinstance(text, str) else json.dumps(text))
    return File(paths.absolute(folder / name))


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
        ("sentence1,sentence2,label\na,b,neutral", "line 2: the score 'neutral' is not a number"),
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
        ("qrels/test.tsv", "q8\td99\t1", "line 6: the document id 'd99' is unknown", False),
        ("qrels/test.tsv", "q99\td1\t1", "line 6: the query id 'q99' is unknown", False),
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


def passages(*texts):
    return [{"docid": 1, "title": "T", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("name", "text", "kind", "rows", "scores"),
    [
        # sentence-transformers' mining.
        (
            "t.jsonl",
            {"query": "q", "answer": list("abc"), "labels": [1, 0, 1]},
            "positives",
            ["qab", "qcb"],
            [],
        ),
        ("t.csv", "query,answer,labels\nq,\"['a' 'b']\",[0 1]", "positives", ["qba"], []),
        (
            "t.jsonl",
            {"query": "q", "answer": ["a", "b"], "scores": [2.5, -1]},
            "scored",
            ["qa", "qb"],
            [2.5],
        ),
        (
            "t.jsonl",
            {"query": "q", "answer": "a", "negative": "b", "scores": [2, 1]},
            "teacher",
            ["qab"],
            [2, 1],
        ),
        # FlagEmbedding, MS MARCO, Tevatron and DPR.
        (
            "t.jsonl",
            {
                "query": "q",
                "pos": ["a", "b"],
                "neg": ["c"],
                "pos_scores": [3, 2],
                "neg_scores": [1],
            },
            "teacher",
            ["qac", "qbc"],
            [3, 1],
        ),
        (
            "t.jsonl",
            {"query": "q", "passages": {"is_selected": [0, 1], "passage_text": ["a", "b"]}},
            "positives",
            ["qba"],
            [],
        ),
        ("triples.train.tsv", "q\ta\tb\n", "positives", ["qab"], []),
        (
            "t.jsonl",
            {
                "query_id": 1,
                "query": "q",
                "positive_passages": passages("a"),
                "negative_passages": passages("b"),
            },
            "positives",
            [["q", "T a", "T b"]],
            [],
        ),
        (
            "t.json",
            [
                {
                    "question": "q",
                    "positive_ctxs": passages("a"),
                    "hard_negative_ctxs": passages("b"),
                }
            ],
            "positives",
            [["q", "T a", "T b"]],
            [],
        ),
        ("t.tsv", "id\tquestion1\tquestion2\tis_duplicate\n1\tq\ta\t0\n", "scored", ["qa"], [0]),
        ("t.csv", "query,passage,is_relevant\nq,a,no\n", "scored", ["qa"], [0]),
        (
            "t.csv",
            'query,pos\nq,"[1] A et al., 2018 [PDF]"',
            "positives",
            [["q", "[1] A et al., 2018 [PDF]"]],
            [],
        ),
        (
            "t.csv",
            "query,positive,topic,year\nq,a,art,1999\nr,b,law,2001",
            "positives",
            ["qa", "rb"],
            [],
        ),
    ],
)
def test_the_layouts_of_other_tools(name, text, kind, rows, scores, tmp_path):
    pairs = read_pairs([saved(tmp_path, name, text)])
    assert (pairs.kind, pairs.scores[0]) == (kind, scores)
    assert [row.fields for row in pairs.rows] == list(map(list, rows))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "query,passage,ok\nq,a,1\nr,b,0", "column ok .*data.label='ok'.*data.label=none"),
        ("t.csv", "query,passage,verdict\nq,a,Relevant\nr,b,Not relevant", "column verdict"),
        ("t.csv", "query,passage,esci_label\nq,a,E\nr,b,I", "column esci_label"),
        ("t.csv", "premise,hypothesis,label\nq,a,0\nr,b,2", "label is a class"),
        (
            "t.csv",
            "sentence1,sentence2,gold_label\nq,a,contradiction",
            "'contradiction' is not a number",
        ),
        ("t.csv", "query,positive,negative_answers\nq,a,b", "negative_answers may hold negatives"),
        ("t.jsonl", {"query": "q", "pos": [{"body": "a"}]}, "line 1: pos has .*no text"),
        ("t.jsonl", {"query": ["q", "r"], "pos": "a"}, "line 1: query is"),
        ("t.jsonl", {"query": "q", "docs": ["a", "b"], "labels": [1]}, "2 document.s. and 1 score"),
        ("t.tsv", "12\t7\t9\n13\t8\t5\n", "ids and no texts"),
    ],
)
def test_what_could_change_the_meaning_is_never_passed_over(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_pairs([saved(tmp_path, name, text)])


def test_the_user_may_name_the_columns(tmp_path):
    file = saved(tmp_path, "t.csv", "left,right,ok\nq,a,1\nr,b,0")
    assert read_pairs([file], pair_tables.Named("left", "right", "ok")).scores == [[1], [0]]
    assert read_pairs([file], pair_tables.Named("right", "left", "none")).rows[1].fields == [
        "b",
        "r",
    ]


def test_twins_take_one_spelling_so_that_none_is_a_negative(tmp_path):
    file = saved(tmp_path, "t.csv", "query,positive,negative\nq,A cat,dog\nQ,mat,a  CAT")
    assert read_pairs([file]).with_one_spelling().positives() == {"q": {"A cat": 1, "mat": 1}}


@pytest.mark.parametrize(
    ("name", "text", "named", "wanted"),
    [
        ("collection.tsv", '103\t"a\n109\tanswer\n', {}, {"103": '"a', "109": "answer"}),
        ("collection.txt", "D1\ta\nD2\tb\n", {}, {"D1": "a", "D2": "b"}),
        ("docs.tsv", "D1\thttp://a\tT\tb\n", {}, {"D1": "T b"}),
        ("t.csv", "docno,text\nx,a\n", {}, {"x": "a"}),
        ("t.jsonl", {"id": 7.0, "contents": "a"}, {}, {"7": "a"}),
        ("t.csv", "name,description\nx,a\n", {}, {"t.csv:2": "a"}),
        ("t.csv", "question,answer\nq,a\n", {}, {"t.csv:2": "a"}),
        ("t.csv", "sku,name,about\n9,x,a\n", {"text": "name,about", "id": "sku"}, {"9": "x a"}),
        ("t.tsv", "a\tb\tk\n", {"text": "2", "id": "3"}, {"k": "b"}),
        ("t.txt", "a\n\nb\n", {}, {"1": "a", "3": "b"}),
        (
            "ap",
            "<DOC>\n<DOCNO> AP-1 </DOCNO>\n<TEXT>\na < b\n</TEXT>\n</DOC>\n",
            {},
            {"AP-1": "a < b"},
        ),
        ("topics", "<top>\n<num> Number: 301\n<title> a\n<desc> b\n</top>\n", {}, {"301": "a"}),
    ],
)
def test_documents_have_their_own_ids(name, text, named, wanted, tmp_path):
    found = documents.read_file(saved(tmp_path, name, text), "document", documents.Named(**named))
    assert documents.texts_by_id(found) == wanted


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "a,b\nx,y\n", "--text"),
        ("t.csv", "body,comment\nx,y\n", "one clear column"),
        ("t.csv", "title,text\nx,\ny,\n", "column text is empty"),
        ("t.jsonl", {"title": "x", "text": ["a", "b"]}, "line 1: text is .*no text"),
    ],
)
def test_documents_that_are_not_clear_are_refused(name, text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        documents.read_file(saved(tmp_path, name, text), "document", documents.Named())


def test_line_numbers_never_meet_judgements(tmp_path):
    write_table(write_beir(tmp_path) / "corpus.jsonl", [["key", "text"], ["d8", "a"]])
    with pytest.raises(UserError, match="corpus.jsonl has no header with the ids"):
        beir.Folder(paths.absolute(tmp_path)).split("test")


def test_a_folder_of_ms_marco(tmp_path):
    files = {
        "collection.tsv": "0\ta\n1\tb\n",
        "queries.train.tsv": "5\tq\n",
        "queries.dev.tsv": "6\tr\n",
    }
    for name, text in (
        files | {"qrels.train.tsv": "5\t0\t1\t1\n", "qrels.dev.small.tsv": "6\t0\t0\t1\n"}
    ).items():
        saved(tmp_path, name, text)
    folder = beir.Folder(paths.absolute(tmp_path))
    assert folder.split("dev") == beir.Qrels({"0": "a", "1": "b"}, {"6": "r"}, {"6": {"0": 1}})


@pytest.mark.parametrize(
    "text",
    [
        "q Q0 a 1 2.5 x\nq Q0 b 2 1 x\n",
        "q\ta\t1\nq\tb\t2\n",
        "qid,docid,docno,rank,score\nq,7,a,0,9\nq,8,b,1,8\n",
    ],
)
def test_a_run_of_trec_ms_marco_or_pyterrier(text, tmp_path):
    first, second = (row.fields for row in beir.read_run(saved(tmp_path, "run", text)))
    assert (first[:2], second[:2]) == (["q", "a"], ["q", "b"]) and float(first[2]) > float(
        second[2]
    )


@pytest.mark.parametrize(
    ("texts", "queries", "qrels", "ndcg", "recall"),
    [
        # As in ArguAna: a judged document is missing, and a query is a document too.
        ({"a": "cat"}, {"q": "cat", "r": "dog"}, ["q a", "r gone"], 50, 50),
        ({"a": "cat mat", "q": "cat"}, {"q": "cat"}, ["q a"], 100, 100),
        ({"1": "cat", "2": "dog"}, {"1": "cat"}, ["1 1", "9 2"], 100, 100),
        ({"a": "cat mat", "b": "cat"}, {"q": "cat"}, ["q a"], 100 / math.log2(3), 100),
        ({"a": "cat", "b": "mat"}, {"q": "dog"}, ["q a"], 0, 0),
    ],
)
def test_scores_follow_trec_eval_and_beir(texts, queries, qrels, ndcg, recall, tmp_path):
    for name, by_id in ("corpus", texts), ("queries", queries):
        write_table(tmp_path / f"{name}.jsonl", [["_id", "text"], *by_id.items()])
    saved(tmp_path, "qrels/test.tsv", "".join(f"{line} 1\n" for line in qrels))
    keys = {"mode": "eval", "init": REFERENCE / "pretraining", "data.dir": tmp_path}
    scores = bert_jax.run(configure("embedding", keys), tmp_path / "run")["test"]
    assert (scores["bm25_ndcg_at_10"], scores["bm25_recall_at_100"]) == pytest.approx(
        (ndcg, recall)
    )


def test_a_folder_of_notes_may_hold_any_table(tmp_path, capsys):
    saved(tmp_path, "notes/a.md", "Call the plumber.")
    saved(tmp_path, "notes/empty.md", "")
    saved(tmp_path, "notes/bank.csv", "date,amount,payee\n2024-01-02,80,plumber\n")
    saved(tmp_path, "notes/faq.csv", "id,text\nq1,Who is our plumber?\n")
    saved(tmp_path, "notes/package.json", {"description": "a tool", "scripts": {"x": "plumber"}})
    queries = saved(tmp_path, "queries.txt", "plumber")
    for model in "bm25", REFERENCE / "pretraining":
        assert main(["search", str(model), str(tmp_path / "notes"), str(queries.path)]) == 0
        found = [result["id"] for result in json.loads(capsys.readouterr().out)["results"]]
        assert sorted(found) == ["a.md", "bank.csv", "package.json", "q1"]
