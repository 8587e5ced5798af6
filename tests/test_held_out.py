"""The automatic dev split: no twin crosses it, in any task, and trained rows are never scored."""

import json
import random
import shutil
import unicodedata
import zlib

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from support import REFERENCE, SMALL, WORDS, build_task, configure, phrases, write_table

import bert_jax
from bert_jax import UserError
from bert_jax.data import splitting
from bert_jax.tasks.common import held_out

pytestmark = pytest.mark.usefixtures("one_device")

RESPELLINGS = (
    str.upper,
    str.lower,
    str.title,
    lambda text: text.replace(" ", "  "),
    lambda text: text.replace(" ", "\u00a0"),
    lambda text: unicodedata.normalize("NFD", text),
    lambda text: unicodedata.normalize("NFKC", text),
)


def long_text(number):
    return " ".join(random.Random(number).choices(WORDS, k=40))


def sides(origins, held):
    pairs = list(zip(origins, held, strict=True))
    return {x for x, flag in pairs if not flag}, {x for x, flag in pairs if flag}


@hypothesis.given(st.text(min_size=1), st.sampled_from(RESPELLINGS))
def test_a_respelling_is_a_twin(text, respell):
    assert splitting.of_texts([respell(text)]).twin == splitting.of_texts([text]).twin


# For each config: its columns, and a row from a text, the row's number and a long text.
LAYOUTS = {
    "classify": (["text", "label"], lambda x, i, _: [x, i % 2]),
    "classify pairs": (["premise", "hypothesis", "label"], lambda x, i, long: [long, x, i % 2]),
    "glue:sst2": (["sentence", "label"], lambda x, i, _: [x, i % 2]),
    "ner": (["text", "spans"], lambda x, i, _: [x, [[0, 1, "X"]]]),
    "squad:v1.1": (["question", "context", "answer"], lambda x, i, long: [x, long, long[0]]),
    "swag": (["startphrase", *"ABCD", "label"], lambda x, i, _: [x, *"abcd", i % 4]),
    "embedding": (["query", "positive"], lambda x, i, _: [x, f"a {i}"]),
    "embedding passages": (["query", "positive"], lambda x, i, long: [x, long]),
    "reranker": (["query", "passage", "score"], lambda x, i, _: [x, f"a {i}", i % 2]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@hypothesis.settings(max_examples=5, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(seed=st.integers(0, 10**6))
def test_no_twin_and_no_long_text_crosses_any_tasks_split(tmp_path, monkeypatch, layout, seed):
    rng, (columns, make_row) = random.Random(seed), LAYOUTS[layout]
    is_tied_by_long_text = layout in ("classify pairs", "squad:v1.1", "embedding passages")
    texts = [f"the café {x}" for x in phrases(90, seed)]
    origins, rows = rng.choices(range(30), k=90), []
    for i, origin in enumerate(origins):
        text = texts[i] if is_tied_by_long_text else rng.choice(RESPELLINGS)(texts[origin])
        rows.append(make_row(text, i, rng.choice(RESPELLINGS)(long_text(origin))))
    file = write_table(tmp_path / "a.jsonl", [columns, *rows])
    drawn, draw = [], held_out.held_out

    def recorded(*arguments, **keywords):
        drawn.append(draw(*arguments, **keywords))
        return drawn[-1]

    with monkeypatch.context() as patch:
        patch.setattr(held_out, "held_out", recorded)
        keys = {"data.train": file}
        if layout.startswith("squad"):
            keys["data.max_question_length"] = 8
        task = build_task(layout.split()[0], keys, tmp_path)
    train, dev = sides(origins, *drawn)
    assert dev and not train & dev and 2 <= drawn[0].sum() <= 20
    assert list(task.evaluations) == ["dev"]


def test_clean_data_has_the_split_of_the_released_rule():
    texts, labels = phrases(200), "abc" * 66 + "dd"
    found = splitting.Pool([splitting.of_texts([x]) for x in texts], labels).drawn(0.1)
    expected = set()
    for label in "abcd":
        own = [x for x, other in zip(texts, labels, strict=True) if other == label]
        own.sort(key=lambda text: zlib.crc32(json.dumps([text]).encode()))
        expected |= set(own[: max(1, round(len(own) / 10))])
    assert sides(texts, found)[1] == expected


def test_a_class_with_one_row_is_trained_on():
    examples, labels = [splitting.of_texts([x]) for x in phrases(22)], "a" * 19 + "bbc"
    assert sides(labels, splitting.Pool(examples, labels).drawn(0.1)) == (set("abc"), set("ab"))


def test_an_entity_type_that_is_only_in_the_held_out_rows_is_no_error(tmp_path):
    rows = [[x, [[0, len(x), f"TYPE{i}"]]] for i, x in enumerate(phrases(10))]
    file = write_table(tmp_path / "a.jsonl", [["text", "spans"], *rows])
    task = build_task("ner", {"data.train": file}, tmp_path)
    assert "dev" in task.evaluations and len(task.head.labels) == 1 + 2 * 10


def test_a_claim_that_is_asked_of_every_document_ties_none_of_them():
    claims = [long_text(-n)[:120] for n in range(1, 6)]
    pairs = [(long_text(n) * 3, claim) for n in range(30) for claim in claims]
    held = splitting.Pool(list(map(splitting.of_texts, pairs)), [""] * 150).drawn(0.1)
    train, dev = sides([document for document, _ in pairs], held)
    assert len(dev) == 3 and not train & dev


def test_the_shorter_of_two_long_texts_ties_its_rows_too():
    pairs = [(long_text(n // 4), long_text(-n - 1) * 2) for n in range(200)]
    held = splitting.Pool(list(map(splitting.of_texts, pairs)), [""] * 200).drawn(0.1)
    train, dev = sides([review for review, _ in pairs], held)
    assert len(dev) == 5 and not train & dev


def test_a_resume_of_pairs_that_are_all_interlinked_draws_the_same_rows():
    rng = random.Random(0)
    pairs = [[long_text(rng.randrange(100)) for _ in "ab"] for _ in range(400)]
    examples = [splitting.of_query(query, [document]) for query, document in pairs]
    held = (pool := splitting.Pool(examples, [""] * 400)).drawn(0.1)
    trained = splitting.digests([x for x, flag in zip(examples, held, strict=True) if not flag])
    assert held.sum() > 20 and np.array_equal(pool.drawn(0.1, trained), held)
    assert np.array_equal(pool.unseen(0.1, trained), held)


def test_rows_that_were_added_since_a_model_was_trained_give_only_their_share():
    examples = [splitting.of_texts([x]) for x in phrases(1200)]
    held = splitting.Pool(examples, [""] * 1200).drawn(0.1, splitting.digests(examples[:1000]))
    assert not held[:1000].any() and 10 < held.sum() < 35


def test_one_document_for_all_rows_still_gives_a_split():
    examples = [splitting.of_texts([long_text(0), x]) for x in phrases(50)]
    assert splitting.Pool(examples, [""] * 50).drawn(0.1).sum() == 5


@hypothesis.given(st.integers(0, 10**6), st.integers(2, 40), st.floats(0.05, 0.5))
def test_groups_stay_together_and_a_resume_draws_the_same_rows(seed, count, share):
    rng = random.Random(seed)
    names, labels = [str(rng.randrange(count)) for _ in range(120)], rng.choices("abc", k=120)
    examples = [splitting.of_texts([x]) for x in phrases(120, seed)]
    pool = splitting.Pool(examples, labels, names)
    train, dev = sides(names, held := pool.drawn(share))
    assert not train & dev and sides(labels, held)[0] == set(labels) and held.mean() < 0.8
    trained = splitting.digests([x for x, flag in zip(examples, held, strict=True) if not flag])
    assert np.array_equal(pool.drawn(share, trained), held)
    assert np.array_equal(pool.unseen(share, trained), held)


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx", "a.parquet", "a.jsonl", "a.json"])
def test_data_group_names_a_column_of_any_table(tmp_path, name):
    rows = [[x, i // 10 % 2, f"customer {i % 10}"] for i, x in enumerate(phrases(60))]
    header, file = ["text", "label", "Customer"], tmp_path / name
    if name == "a.json":
        file.write_text(json.dumps([dict(zip(header, row, strict=True)) for row in rows]))
    else:
        write_table(file, [header, *rows])
    keys = {"data.train": file, "data.group": "customer"}
    dev = build_task("classify", keys, tmp_path).evaluations["dev"]
    dev.score({}, {"output": np.zeros((6, 2))})
    lines = map(json.loads, (tmp_path / "dev_predictions.jsonl").read_text().splitlines())
    customer_of = {text: who for text, _, who in rows}
    assert len({customer_of[line["text"]] for line in lines}) == 1
    with pytest.raises(UserError, match="the column 'client'"):
        build_task("classify", keys | {"data.group": "client"}, tmp_path)
    with pytest.raises(UserError, match="there is a dev split already"):
        build_task("classify", keys | {"data.dev": file}, tmp_path)


def test_rows_without_a_group_stand_alone(tmp_path):
    lines = [
        {"text": x, "label": i % 2} | ({"who": "a"} if i < 4 else {})
        for i, x in enumerate(phrases(60))
    ]
    (file := tmp_path / "a.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    assert build_task("classify", {"data.train": file, "data.group": "who"}, tmp_path).evaluations


@pytest.mark.slow
def test_a_search_model_is_never_scored_on_its_trained_queries_as_held_out(tmp_path, messages):
    rows = [[x, f"a {x}"] for x in phrases(40)]
    file = write_table(tmp_path / "a.jsonl", [["query", "positive"], *rows])
    upper = write_table(
        tmp_path / "b.jsonl", [["query", "positive"], *([a.upper(), b] for a, b in rows)]
    )
    keys = SMALL | {"data.train": file, "data.test": upper, "train.steps": 1, "model.width": 16}
    results = bert_jax.run(configure("embedding", keys), tmp_path / "run")
    assert (results["dev"]["overlap"], results["test"]["overlap"]) == (0, 36)
    assert "36 of the 40 examples of the test split are in the training data" in messages.text

    keys = {"mode": "eval", "init": tmp_path / "run", "data.train": file}
    assert bert_jax.run(configure("embedding", keys), tmp_path / "eval")["dev"] == results["dev"]
    with pytest.raises(UserError, match="would not be those of its training"):
        bert_jax.run(configure("embedding", keys | {"data.dev_share": 0.5}), tmp_path / "half")

    # Training on from it, with a larger share, finds no more rows that it has not seen.
    keys = {"data.train": file, "data.dev_share": 0.5}
    build_task("embedding", keys, tmp_path, tmp_path / "run")
    assert messages.text.count("4 of the 40 rows are held out") == 2


def test_an_older_model_that_was_trained_on_a_whole_table_is_scored_on_none_of_it(tmp_path):
    stored = REFERENCE.parent / "stored" / "4cea522"
    model = shutil.copytree(stored / "workdirs" / "embedding", tmp_path / "model")
    keys = {"data.train": stored / "data" / "pairs.tsv"}
    assert "dev" in build_task("embedding", keys, tmp_path, model).evaluations
    description = model / "config.json"
    description.write_text(description.read_text().replace("/tmp/stored", str(stored)))
    assert not build_task("embedding", keys, tmp_path, model).evaluations


def test_a_fault_in_the_test_file_ends_the_run_before_it_trains(tmp_path):
    rows = [["text", "label"], *([x, i % 2] for i, x in enumerate(phrases(20)))]
    keys = {"data.train": write_table(tmp_path / "a.csv", rows)}
    unknown = write_table(tmp_path / "b.csv", [["text", "label"], ["a cat", 7]])
    for file, message in (unknown, "the label '7' is unknown"), (tmp_path / "typo.csv", "typo.csv"):
        with pytest.raises(UserError, match=message):
            build_task("classify", keys | {"data.test": file}, tmp_path, REFERENCE / "pretraining")
    unlabelled = write_table(tmp_path / "c.csv", [["text"], ["a cat"]])
    assert list(build_task("classify", keys | {"data.test": unlabelled}, tmp_path).evaluations) == [
        "dev"
    ]
