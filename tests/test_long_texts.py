"""Texts over a model's limit: a classifier's ways to take them, and more positions."""

import itertools
import json
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL, build_task, configure, json_lines, random_params, write_table

import bert_jax
from bert_jax import UserError
from bert_jax.corpus.parts import Cutter
from bert_jax.corpus.tokenized import Tokenized
from bert_jax.data.long_texts import fitted
from bert_jax.data.packing import Example
from bert_jax.families import preset
from bert_jax.heads.masked_lm import MaskedLM
from bert_jax.inference.batches import Shapes
from bert_jax.inference.bert import Bert
from bert_jax.runtime import devices
from bert_jax.storage.export import export
from bert_jax.storage.source import Source
from bert_jax.tasks.pretraining.lengthen import lengthened
from bert_jax.training.evaluation import make_eval_step, make_evaluator


@given(st.integers(1, 200), st.integers(0, 200), st.integers(8, 40))
def test_windows_hold_every_token_of_the_longer_text_once(tokenizer, a, b, length):
    sides = [list(range(100, 100 + a)), list(range(1000, 1000 + b))]
    windows, _ = fitted(tokenizer, sides[0], sides[1] or None, length, "windows", 1000)
    seen, longer = np.concatenate([w.ids for w in windows]), sides[b > a]
    assert seen[np.isin(seen, longer)].tolist() == longer
    sizes = [len(w.ids) for w in windows]
    assert max(sizes) <= min(length, min(sizes) + 1)


def test_head_and_tail_and_too_many_windows_count_as_truncated(tokenizer):
    ids = list(range(100, 200))
    (example,), is_cut = fitted(tokenizer, ids, None, 10, "head_tail")
    assert is_cut and example.ids[1:-1].tolist() == ids[:2] + ids[-6:]
    assert [fitted(tokenizer, ids, None, 12, "windows", n)[1] for n in (9, 10)] == [True, False]


def texts_and_labels(count=48):
    """Only the last word tells the label."""
    rng = random.Random(0)
    return [
        [" ".join(rng.choices("abcdef", k=rng.randint(3, 60))) + " " + "xy"[i % 2], "xy"[i % 2]]
        for i in range(count)
    ]


def test_a_batch_has_all_the_windows_of_its_texts(tmp_path):
    rows = texts_and_labels()
    file = write_table(tmp_path / "t.csv", [["text", "label"], *rows])
    keys = {"data.train": file, "data.dev": file, "data.long_texts": "windows"}
    task = build_task("classify", keys | {"data.max_length": 16, "train.batch_size": 8}, tmp_path)
    for found in itertools.islice(task.batches(0), 6), task.evaluations["dev"].batches():
        seen = []
        for batch in found:
            for row, slot in zip(*np.nonzero(batch["example_weights"]), strict=True):
                seen.append(text := batch["example_ids"][row, slot])
                own = np.argwhere(batch["text_numbers"] == batch["text_numbers"][row, slot])
                tokens = sum((batch["segment_ids"][r] == s + 1).sum() - 2 for r, s in own)
                assert tokens == len(rows[text][0].split())
                assert batch["labels"][row, slot] == text % 2
        assert sorted(seen) == list(range(len(rows)))


@pytest.mark.parametrize("way", ["windows", pytest.param("head_tail", marks=pytest.mark.slow)])
def test_a_classifier_learns_from_the_end_of_long_texts_and_load_agrees(way, tmp_path):
    rows = texts_and_labels()
    file = write_table(tmp_path / "t.csv", [["text", "label"], *rows])
    keys = {"data.train": file, "data.dev": file, "data.long_texts": way, "data.max_length": 16}
    keys |= {"train.batch_size": 16, "train.steps": 80, "model.width": 32}
    assert bert_jax.run(configure("classify", SMALL | keys), tmp_path / "run")["dev"]["f1"] > 95
    bert_jax.export(tmp_path / "run", tmp_path / "out")
    scored = [line["score"] for line in json_lines(tmp_path / "run" / "dev_predictions.jsonl")]
    for name in "run", "out":
        with pytest.warns(match="truncated") if way == "head_tail" else np.errstate():
            found = bert_jax.load(tmp_path / name).classify([text for text, _ in rows])
        np.testing.assert_allclose([each.score for each in found], scored, atol=1e-5)


def small_source(tokenizer, family, **changes):
    shape = {"layers": 2, "width": 16, "vocab_size": 64, "max_positions": 16, **changes}
    config = preset("tiny", family=family, **shape)
    return Source("small", config, tokenizer, lambda: random_params(MaskedLM(config)))


@pytest.mark.parametrize(
    ("family", "window", "exported"),
    [
        ("bert", 0, "BertForMaskedLM"),
        ("bert", 20, "LongformerForMaskedLM"),
        ("distilbert", 20, "LongformerForMaskedLM"),
        ("mpnet", 0, "MPNetForMaskedLM"),
    ],
)
def test_a_repeated_table_leaves_short_texts_as_they_were(
    family, window, exported, tokenizer, tmp_path
):
    short = small_source(tokenizer, family, position_offset=2 * (family == "mpnet"))
    assert export(lengthened(short, 40, None, window), tmp_path) == exported
    longer = bert_jax.load(tmp_path)
    np.testing.assert_allclose(*(x.encode(["a b c"])[0] for x in (longer, Bert(short))), atol=1e-5)
    table = longer.params["encoder"]["positions"]["embedding"][longer.config.position_offset :]
    assert len(table) == 40 and (table[16:] == table[:24]).all()


def test_only_global_layers_get_a_larger_theta_and_other_requests_are_refused(tokenizer):
    modern = small_source(tokenizer, "modernbert")
    for theta, wanted in (None, 16 * 160_000), (5e5, 5e5):
        kinds = lengthened(modern, 128, theta, 0).config.layer_kinds
        assert [kind.rope_theta for kind in kinds] == [wanted, 10_000, 10_000]
    for family, arguments, cause in [
        ("modernbert", (16, None, 0), "has 16 positions already"),
        ("modernbert", (32, None, 8), "model.window"),
        ("albert", (32, None, 8), "model.window"),
        ("bert", (32, 1e5, 0), "model.rope_theta"),
    ]:
        with pytest.raises(UserError, match=cause):
            lengthened(small_source(tokenizer, family), *arguments)


@pytest.mark.slow
def test_longer_reports_the_loss_on_both_sides_of_the_old_limit_and_resumes(
    tokenizer, corpus, tmp_path
):
    export(small_source(tokenizer, "bert", layers=1), tmp_path / "short")
    keys = {"init": tmp_path / "short", "data.train": corpus, "data.max_length": 48}
    keys |= {"data.dev": corpus, "train.batch_size": 8, "model.window": 8}
    for steps in 2, 3:
        dev = bert_jax.run(configure("longer", keys | {"train.steps": steps}), tmp_path / "run")[
            "dev"
        ]
        low, high = sorted([dev["before_limit_loss"], dev["past_limit_loss"]])
        assert low < dev["mask_loss"] < high
    again = {"mode": "eval", "init": tmp_path / "run", "data.dev": corpus, "train.batch_size": 8}
    scored = bert_jax.run(configure("longer", again), tmp_path / "again")["dev"]
    assert scored["past_limit_loss"] == pytest.approx(dev["past_limit_loss"])
    bert_jax.export(tmp_path / "run", tmp_path / "out")
    theirs = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (theirs["attention_window"], theirs["max_position_embeddings"]) == ([16], 49)


def test_longer_says_when_the_new_positions_would_not_learn(
    tokenizer, pretraining, tmp_path, messages
):
    export(small_source(tokenizer, "bert", layers=1, max_positions=32), short := tmp_path / "short")
    (lines := tmp_path / "lines.txt").write_text("".join(f"a cat {i}\n" for i in range(300)))
    keys = {"init": short, "data.max_length": 96, "train.batch_size": 8, "train.steps": 1}
    text = keys | {"data.train": lines, "data.dev": lines, "data.document": "line"}
    bert_jax.run(configure("longer", text), tmp_path / "lines")
    assert "Only 0.0% of the tokens lie past position 32" in messages.text
    for more, cause in [
        (text | {"objective.name": "distil", "objective.teacher": short}, "teacher only 32"),
        (keys | {"data.dir": pretraining["data.dir"], "data.raw_text": False}, "no position past"),
    ]:
        with pytest.raises(UserError, match=cause):
            bert_jax.run(configure("longer", more), tmp_path / cause)


def test_windows_are_evaluated_in_chunks_and_max_windows_needs_them(tmp_path):
    file = write_table(tmp_path / "t.csv", [["text", "label"], *texts_and_labels()])
    keys = {"data.train": file, "data.dev": file, "data.max_length": 16, "data.max_windows": 8}
    task = build_task("classify", keys | {"data.long_texts": "windows"}, tmp_path)
    mesh, params = devices.make_mesh(), random_params(task.model)

    def scores(parts):
        return make_evaluator(task, mesh, make_eval_step(task, mesh, parts), parts)(params)["dev"]

    assert scores(8) == pytest.approx(scores(1), abs=1e-3)
    with pytest.raises(UserError, match="data.max_windows goes with"):
        build_task("classify", keys, tmp_path)


def test_long_rows_get_long_parts_of_a_book_and_few_shapes(tokenizer):
    ends, none = np.arange(1, 20_001) * 16, np.zeros(0, np.uint64)
    book = Tokenized("0" * 32, 0, none, np.zeros(len(ends), np.uint64), ends, np.arange(ends[-1]))
    short, long = (Cutter(tokenizer, 0, length, none).parts(book) for length in (512, 8192))
    assert [len(parts[0].ids) for parts in (short, long)] == [12_288, 12 * 8192]
    np.testing.assert_array_equal(np.concatenate([part.ids for part in long]), book.ids)
    examples = [Example(np.ones(n, np.int32), n) for n in range(1025, 8193, 97)]
    shapes = {batch["token_ids"].shape for batch in Shapes().batches(examples)}
    assert shapes == {(1, n) for n in (1536, 2048, 3072, 4096, 6144, 8192)}
