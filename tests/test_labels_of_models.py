"""What a model's folder says of its labels and prompts, and what its export says in turn."""

import json
import shutil
import unicodedata

import numpy as np
import pytest
import tokenizers
from support import REFERENCE, SMALL, configure, json_lines, phrases, write_table

import bert_jax
from bert_jax import UserError, cli, paths
from bert_jax.heads import classifier
from bert_jax.heads.head import Head
from bert_jax.io.columns import ColumnSpec, read_labelled_table
from bert_jax.io.datasets.tagged import read_tagged
from bert_jax.io.tables import File
from bert_jax.scoring.entities import tags_of_model
from bert_jax.text.learn_bytes import learn_byte_bpe

pytestmark = pytest.mark.usefixtures("one_device")


def changed(model, folder, **config):
    shutil.copytree(model, folder)
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | config))
    return folder


@pytest.fixture(scope="module")
def pair_model(tmp_path_factory):
    """An export of a classifier of pairs, whose first class is the match."""
    folder = tmp_path_factory.mktemp("pairs")
    rows = [(x, x[::-1], ("relevant", "unrelated")[i % 2]) for i, x in enumerate(phrases(8))]
    keys = {"init": REFERENCE / "pretraining", "train.steps": 2, "optimizer.learning_rate": 0.05}
    bert_jax.run(configure("classify", keys), folder / "run", train=rows, dev=rows)
    bert_jax.export(folder / "run", folder / "model")
    return folder / "model"


@pytest.mark.parametrize(
    ("names", "match"),
    [
        (["relevant", "unrelated"], 0),
        (["duplicate", "not_duplicate"], 0),
        (["no match", "match"], 1),
        (["LABEL_0", "LABEL_1"], 1),
        (["other", "irrelevant"], 0),
        (["alpha", "beta"], None),
    ],
)
def test_the_names_say_which_class_is_relevant(names, match, pair_model, tmp_path):
    bert = bert_jax.load(changed(pair_model, tmp_path / "m", id2label=dict(enumerate(names))))
    if match is None:
        with pytest.raises(UserError, match="'alpha' and 'beta'"):
            bert.rank("cat", ["dog"])
        return
    chances = [x.scores[bert.labels[match]] for x in bert.classify(("cat", x) for x in phrases(5))]
    assert [x.index for x in bert.rank("cat", phrases(5))] == np.argsort(chances)[::-1].tolist()


def test_a_reranker_also_gets_the_documents_that_bm25_leaves(pair_model, tmp_path):
    (tmp_path / "d.txt").write_text("dog\ncat\nlog")
    (tmp_path / "q.txt").write_text("cat")
    files = [str(tmp_path / name) for name in ("d.txt", "q.txt")]
    assert (
        cli.main(
            ["search", "bm25", *files, f"--rerank={pair_model}", f"--output={tmp_path}/o.jsonl"]
        )
        == 0
    )
    wanted = [x.text for x in bert_jax.load(pair_model).rank("cat", ["dog", "cat", "log"])]
    assert [x["text"] for x in json_lines(tmp_path / "o.jsonl")[0]["results"]] == wanted


@pytest.mark.parametrize("architectures", [["BertForMoods"], ["MyModel"], None])
def test_labels_keep_their_names_whatever_the_class_is_called(architectures, pair_model, tmp_path):
    for model in pair_model, REFERENCE / "tagger":
        other = bert_jax.load(changed(model, tmp_path / model.name, architectures=architectures))
        usual = bert_jax.load(model)
        assert other.labels == usual.labels and other.predict(["a cat"]) == usual.predict(["a cat"])


@pytest.mark.slow
def test_a_cross_encoders_prompt_is_applied_trained_with_and_exported(pair_model, tmp_path):
    model = changed(pair_model, tmp_path / "model")
    settings = {"model_type": "CrossEncoder", "prompts": {"q": "the "}, "default_prompt_name": "q"}
    (model / "config_sentence_transformers.json").write_text(json.dumps(settings))
    assert bert_jax.load(model).rank("cat", ["dog"]) == bert_jax.load(pair_model).rank(
        "the cat", ["dog"]
    )
    keys = {"train.steps": 1, "data.dev_share": 0}
    bert_jax.run(
        configure("reranker", keys | {"init": model}), tmp_path / "a", train=[("cat", "dog", "log")]
    )
    bert_jax.run(
        configure("reranker", keys | {"init": pair_model}),
        tmp_path / "b",
        train=[("the cat", "dog", "log")],
    )
    bert_jax.export(tmp_path / "a", tmp_path / "export")
    assert bert_jax.load(tmp_path / "export").rank("cat", ["mat"]) == bert_jax.load(
        tmp_path / "b"
    ).rank("the cat", ["mat"])


def test_special_labels_among_tags_are_outside_every_entity():
    bio = ["O", "B-PER", "I-PER"]
    for special in ["[CLS]", "[SEP]"], ["X", "[PAD]"], ["<pad>"], ["PAD"]:
        assert tags_of_model(bio + special) == {x: x for x in bio} | dict.fromkeys(special, "O")
    assert tags_of_model(["O", "PER", "[CLS]"]) == {"O": "O", "PER": "I-PER", "[CLS]": "O"}
    assert tags_of_model(["NOUN", "VERB", "X", "[CLS]"]) == {}


@pytest.fixture(scope="module")
def byte_level():
    return learn_byte_bpe([phrases(200)], lambda *_: 1, 280, False)


def test_a_byte_level_taggers_export_reads_split_words_as_in_training(byte_level, tmp_path):
    byte_level.save(paths.absolute(tmp_path))
    words = ["the", "cat", "U.S.", "dog"]
    keys = SMALL | {"vocab": tmp_path, "model.family": "modernbert", "train.steps": 1}
    rows = [(words, ["O", "B-X", "O", "O"])]
    bert_jax.run(configure("ner", keys), tmp_path / "run", train=rows, dev=rows)
    bert_jax.export(tmp_path / "run", tmp_path / "out")
    exported = tokenizers.Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    wanted = [i for ids in byte_level.word_ids(words) for i in ids]
    assert exported.encode(words, is_pretokenized=True).ids[1:-1] == wanted
    found = exported.encode(text := " ".join(words))
    assert found.ids[1:-1] == wanted and text[slice(*found.word_to_chars(1))] == "cat"
    assert bert_jax.load(tmp_path / "out").tag(text) == bert_jax.load(tmp_path / "run").tag(text)


def test_an_answer_never_ends_inside_a_decomposed_syllable(byte_level, tmp_path):
    byte_level.save(paths.absolute(tmp_path))
    context = unicodedata.normalize("NFD", "서울 서울 서울")
    keys = SMALL | {
        "vocab": tmp_path,
        "train.steps": 1,
        "data.stride": 8,
        "data.max_question_length": 8,
    }
    rows = [("cat", context, context[:5])]
    bert_jax.run(configure("squad", keys), tmp_path / "run", train=rows, dev=rows)
    (answers,) = json.loads((tmp_path / "run" / "nbest_predictions.json").read_text()).values()
    assert {unicodedata.normalize("NFC", x["text"].strip())[-1] for x in answers} == {"서", "울"}


def test_of_many_labels_the_likeliest_are_written_and_the_sets_score_is_exact():
    head = Head("classifier", tuple(map(str, range(500))), "labels")
    logits = np.random.default_rng(0).normal(-5, 2, (3, 500))
    for few, whole in zip(
        *(classifier.decode(head, logits, most=x) for x in (7, None)), strict=True
    ):
        likeliest = sorted(whole.scores, key=whole.scores.get)[-7:]
        assert few.scores == {label: whole.scores[label] for label in likeliest}
        exact = np.prod([p if x in few.labels else 1 - p for x, p in whole.scores.items()])
        assert few.labels == whole.labels and few.set_score == pytest.approx(exact)


@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize("emoji", [1, 2])
@pytest.mark.parametrize("line_end", [1, 2])
def test_offsets_as_python_or_a_browser_counts_them(line_end, emoji, is_quoted, tmp_path):
    """The last text has no spaces to show its words, and is read as the others are."""
    rows, texts = [], [("😀😀😀 To ", "Paris"), ("a\r\nb\r\nc ", "Rome"), ("😀\r\n去", "北京")]
    for before, name in texts:
        start = len(before.replace("😀", "e" * emoji).replace("\r\n", "n" * line_end))
        span = {"start": start, "end": start + len(name), "label": "LOC"}
        rows.append({"text": f"{before}{name} today", "spans": [span]})
        span |= {"text": name} if is_quoted else {}
    (file := tmp_path / "spans.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = read_tagged(File(paths.absolute(file)), 0, ColumnSpec(), ())
    assert [x.spans for x in found] == [(("LOC", len(a), len(a + b)),) for a, b in texts]


SPAN = {"start": 3, "end": 7, "text": "Mara", "labels": ["PER"]}  # A browser counts 😀 as two.
RESULTS = [
    {"from_name": "label", "value": SPAN},
    {"from_name": "topic", "value": {"choices": ["a"]}},
]


@pytest.mark.parametrize("layout", ["json", "min", "csv"])
def test_the_exports_of_label_studio(layout, tmp_path, messages):
    """The second task has no annotation yet."""
    texts, file = (
        ["😀 Mara left", "Bo"],
        tmp_path / f"export.{'csv' if layout == 'csv' else 'json'}",
    )
    header = ["id", "text", "label", "topic", "annotator", "annotation_id"]
    rows = [[1, texts[0], [SPAN], "a", 1, 0], [2, texts[1]]]
    if layout == "csv":
        rows[0][2] = json.dumps([SPAN])
        write_table(file, [header, rows[0], [*rows[1], "", "", "", ""]])
    elif layout == "min":
        file.write_text(json.dumps([dict(zip(header, row, strict=False)) for row in rows]))
    else:
        annotations = [[{"id": 5, "result": RESULTS}], [{"result": [], "was_cancelled": True}]]
        each = zip(texts, annotations, strict=True)
        file.write_text(json.dumps([{"data": {"text": a}, "annotations": b} for a, b in each]))
    (annotated,) = read_tagged(File(paths.absolute(file)), 0, ColumnSpec(), ())
    assert annotated.spans == (("PER", 2, 6),) and "1 task(s) have no annotation" in messages.text
    (row,), *_ = read_labelled_table(File(paths.absolute(file)), ColumnSpec(label="topic"))
    assert row.fields == [texts[0], "a"]
