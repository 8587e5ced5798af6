"""A tagger's files: schemes of tags, lists of tokens, and character spans."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from support import REFERENCE, SMALL, build_task, configure, json_lines, write_table

import bert_jax
from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.config import checked
from bert_jax.io.datasets.conll import read_conll
from bert_jax.io.tables import File
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.tagging import ner
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece

pytestmark = pytest.mark.usefixtures("one_device")

WORDS, BIO = list("abcde"), ["B-PER", "I-PER", "O", "B-LOC", "O"]


def conll(tags):
    return "".join(f"{word} {tag}\n" for word, tag in zip(WORDS, tags.split(), strict=True))


def task_of(folder, content, source=REFERENCE / "pretraining", **keys):
    if isinstance(content, str):
        (folder / "data").write_text(content)
    file = folder / "data" if isinstance(content, str) else content
    keys = {f"data.{k}": v for k, v in (keys | {"train": file, "dev": file, "context": 0}).items()}
    mode = "train" if source == REFERENCE / "pretraining" else "eval"
    return build_task("ner", keys | {"mode": mode}, folder, source)


def tags_of(task):
    return [task.head.labels[i] for i in task.sample["labels"][0, 0] if i >= 0]


@pytest.mark.parametrize(
    "content",
    [
        conll("B_PER I_PER O B_LOC O"),
        conll("PER-B PER-I O LOC-B O"),
        'text\tspans\na b c d e\t[[0,3,"PER"],[6,7,"LOC"]]\n',
        'text,spans\r\n"a\r\n\r\nb c d e","[[0,6,""PER""],[9,10,""LOC""]]"\r\n',
        conll("BPER IPER O BLOC O"),
        conll("I-PER E-PER O E-LOC O"),
        conll("B-PER L-PER O U-LOC O"),
        json.dumps({"id": 0, "tokens": WORDS, "ner_tags": BIO}),
        json.dumps({"text": "a b c d e", "label": [[0, 4, "PER"], [6, 7, "LOC"]]}),
        json.dumps(
            {
                "data": "a b c d e",
                "entities": [
                    {"start_offset": a, "end_offset": b, "label": x}
                    for a, b, x in [(6, 7, "LOC"), (0, 3, "PER")]
                ],
            },
            indent=2,
        ),
    ],
    ids=lambda content: content[:20],
)
def test_every_layout_gives_the_same_tags(tmp_path, content):
    assert tags_of(task_of(tmp_path, content)) == BIO


def test_numbered_tags_take_their_names_from_the_key_or_from_parquet(tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    rows = [["tokens", "ner_tags"], [WORDS, list(map(names.index, BIO))]]
    about = {"info": {"features": {"ner_tags": {"feature": {"names": names}}}}}
    file = write_table(tmp_path / "a.parquet", rows, metadata={"huggingface": json.dumps(about)})
    assert tags_of(task_of(tmp_path, file)) == BIO
    file = write_table(tmp_path / "a.jsonl", rows)
    assert tags_of(task_of(tmp_path, file, label_names=",".join(names))) == BIO
    with pytest.raises(UserError, match="line 1: the tag 1 has no name.*data.label_names"):
        task_of(tmp_path, file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (conll("B-PER I-PER 0 0 0"), "line 3: the tag '0' is neither O nor like"),
        (conll("B-PER LOC O O O"), "line 2: the tag 'LOC'"),
        (conll("B_PER I_PER O X_PER O"), "line 4: the tag 'X_PER'"),
        ('{"tokens": ["a"], "ner_tags": ["O", "O"]}', "lists of one length"),
        ('{"text": "ab", "spans": [[1, 3, "X"]]}', "line 1: the span .* 2 characters"),
        (
            '{"text": "ab", "spans": [{"start": 0, "end": 1, "label": "X", "text": "b"}]}',
            "covers 'a'",
        ),
        ('{"text": "ab", "label": "spam"}', "no list of spans"),
    ],
    ids=lambda value: value[:20],
)
def test_a_tag_or_a_span_that_does_not_fit_is_named(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        task_of(tmp_path, content)


def test_a_comment_as_wide_as_the_words_is_no_word(tmp_path):
    (tmp_path / "a").write_text(
        "# id 1a\tdomain=en\nwe _ _ O\n\n# id 2b\tdomain=en\n# _ _ O\nin _ _ B-X\n"
    )
    for column in 0, None:
        found = read_conll(File(paths.absolute(tmp_path / "a")), column)
        assert [[word.fields[0] for word in sentence] for (sentence,) in found] == [
            ["we"],
            ["#", "in"],
        ]


@pytest.mark.parametrize("written", ["own", "B-PER I-PER O B-LOC O"])
@pytest.mark.parametrize(
    "own", ["B-PER E-PER O S-LOC O", "I-PER I-PER O I-LOC O", "PER PER O LOC O"]
)
def test_a_tagger_from_elsewhere_is_scored_in_its_own_scheme(tmp_path, own, written):
    model, labels = (
        shutil.copytree(REFERENCE / "tagger", tmp_path / "model"),
        sorted(set(own.split())),
    )
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"id2label": dict(enumerate(labels))}))
    task = task_of(tmp_path, conll(own if written == "own" else written), model)
    output = np.ones((1, 16, 2))
    output[0, 1:6, 0] = list(map(labels.index, own.split()))
    scores = task.evaluations["dev"].score({}, {"output": output})
    assert (scores["accuracy"], scores["f1"], scores["examples/PER"]) == (100, 100, 1)


def test_spans_train_are_scored_by_characters_and_come_back(tmp_path, messages, capsys):
    def line(text, *spans, answer="accept"):
        return [text, [{"start": a, "end": b, "label": x} for a, b, x in spans], 1, answer]

    rows = [line(f"{x}, k  q z", (3, 7, "ORG"), (8, 9, "LOC")) for x in "abcdefgh"]
    rows += [
        line("k  q mn", (0, 4, "ORG"), (3, 4, "LOC"), (5, 6, "LOC")),
        line("k q", answer="reject"),
    ]
    file = write_table(tmp_path / "a.jsonl", [["text", "spans", "_input_hash", "answer"], *rows])
    keys = {"data.train": file, "data.dev": file, "data.context": 0, "train.steps": 60}
    dev = bert_jax.run(configure("ner", SMALL | keys), tmp_path / "run")["dev"]
    # The nested span and the one that cuts a word stay in the gold, and cannot be found.
    assert (dev["precision"], dev["recall"]) == pytest.approx((100 * 17 / 18, 100 * 17 / 19))
    for said in (
        "1 of the 19 spans overlap",
        "1 of the 19 spans cut a word",
        "1 text(s) have the answer",
    ):
        assert said in messages.text
    written = json_lines(tmp_path / "run/dev_predictions.jsonl")[0]["spans"]
    assert [(s["text"], s["label"], s["start"]) for s in written] == [
        ("k  q", "ORG", 3),
        ("z", "LOC", 8),
    ]
    assert [vars(s) for s in bert_jax.load(tmp_path / "run").tag(rows[0][0])] == [
        pytest.approx(s, abs=1e-5) for s in written
    ]
    assert main(["errors", str(tmp_path / "run")]) == 0
    assert ["LOC", "(none)", "2"] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_the_columns_of_training_are_those_of_evaluation(tmp_path):
    file = write_table(
        tmp_path / "a.jsonl", [["text", "spans", "gold"], ["a b", [], [[0, 1, "X"]]]]
    )
    keys = {"data.train": file, "data.dev": file, "data.context": 0}
    trained = build_task("ner", keys | {"data.label": "gold"}, tmp_path)
    source = dataclasses.replace(open_source(REFERENCE / "tagger"), head=trained.head)
    config = checked(configure("ner", keys | {"mode": "eval", "data.max_length": 32}))
    assert tags_of(ner.build(config, source, paths.absolute(tmp_path))) == ["B-X", "O"]


def test_a_script_without_spaces_is_tagged_piece_by_piece():
    tokenizer = WordPiece([*SPECIAL_TOKENS, "アダ", "##は", "##です", "a", "##b"], False)
    text = "アダはです ab"
    found = [
        [text[w.start : w.end] for w in tokenizer.words_to_tag(text, x)] for x in (False, True)
    ]
    assert found == [["アダはです", "ab"], ["アダ", "は", "です", "ab"]]


def test_real_exports_of_prodigy_and_doccano(real_data, tmp_path):
    keys = {"data.dir": real_data / "ner_spans", "data.context": 0}
    assert build_task("ner", keys, tmp_path).head.labels == (
        "O",
        "B-FASHION_BRAND",
        "I-FASHION_BRAND",
    )
    assert (
        "B-PERSON"
        in task_of(tmp_path, real_data / "ner_spans/doccano_example_relations.jsonl").head.labels
    )
