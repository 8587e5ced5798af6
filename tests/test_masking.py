import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bert_jax
from bert_jax import UserError
from bert_jax.corpus.examples import ordered_pairs
from bert_jax.corpus.parts import Part
from bert_jax.data.masking import Masking, mask, unmask
from bert_jax.data.packing import join, lay_out, pack
from bert_jax.tasks.pretraining.pretrain_records import wanted_masking


def packed(tokenizer, examples, length=256):
    """Each example is the lengths of its words, in pieces."""
    spelt = tokenizer.piece_ids([" ".join("a" * n for n in sizes) for sizes in examples])
    joined = [join(tokenizer, ids[: len(ids) // 2 + 1], ids) for ids in spelt]
    return lay_out(joined, pack([len(e.ids) for e in joined], length, 4), length, 4)


def chosen(batch):
    result = np.zeros(batch["token_ids"].shape, bool)
    row, slot = np.nonzero(batch["mlm_weights"])
    result[row, batch["mlm_places"][row, slot]] = True
    return result


@given(
    st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=20), min_size=1, max_size=12),
    st.sampled_from([0.05, 0.15, 0.4]),
    st.booleans(),
)
def test_each_example_gets_its_share_in_whole_units(tokenizer, examples, rate, whole_word):
    clean = packed(tokenizer, examples)
    rows = np.arange(len(clean["token_ids"]))
    batch = mask(clean, tokenizer, Masking(rate, whole_word=whole_word), 256, [1], rows)
    np.testing.assert_array_equal(unmask(batch)["token_ids"], clean["token_ids"])
    picked = chosen(batch)
    assert (batch["token_ids"] == clean["token_ids"])[~picked].all()
    for row, slot in zip(*np.nonzero(clean["example_weights"]), strict=True):
        inside = clean["segment_ids"][row] == slot + 1
        units = []
        for i, is_picked in zip(clean["token_ids"][row, inside], picked[row, inside], strict=True):
            if i in (tokenizer.cls_id, tokenizer.sep_id):
                assert not is_picked
            elif whole_word and tokenizer.vocab[i].startswith("##"):
                units[-1].append(is_picked)
            else:
                units.append([is_picked])
        assert all(len(set(unit)) == 1 for unit in units)
        short = max(1, round(rate * inside.sum())) - sum(map(sum, units))
        assert short >= 0 and all(len(unit) > short for unit in units if not unit[0])


def test_places_are_uniform_and_fates_have_their_shares(tokenizer):
    clean = packed(tokenizer, [[1] * 24] * 2000, 40)
    batch = mask(clean, tokenizer, Masking(0.25, (0.5, 0.3, 0.2)), 10, [0], np.arange(2000))
    picked = chosen(batch)
    ordinary = clean["token_ids"][0] == tokenizer.vocab.index("a")
    assert picked.mean(0)[ordinary] == pytest.approx(10 / 37, abs=0.035)
    shown, chance = batch["token_ids"][picked], 0.2 / len(tokenizer)
    assert np.mean(shown == tokenizer.mask_id) == pytest.approx(0.5 + chance, abs=0.012)
    assert np.mean(shown == clean["token_ids"][picked]) == pytest.approx(0.3 + chance, abs=0.012)


def test_a_rows_mask_depends_on_the_seed_and_its_number_alone(tokenizer):
    clean, scheme = packed(tokenizer, [[2] * 12] * 8, 40), Masking(whole_word=True)
    whole = mask(clean, tokenizer, scheme, 8, [3, 4], np.arange(8))["token_ids"]
    rows = np.array([2, 3, 6])
    some = mask({k: v[rows] for k, v in clean.items()}, tokenizer, scheme, 8, [3, 4], rows)
    np.testing.assert_array_equal(some["token_ids"], whole[rows])
    assert (mask(clean, tokenizer, scheme, 8, [3, 5], np.arange(8))["token_ids"] != whole).any()


def test_the_originals_slots_and_impossible_settings():
    assert [Masking().predictions(length) for length in (128, 512)] == [20, 80]
    for settings in {"rate": 0}, {"rate": float("nan")}, {"shares": (80, 10, 10)}:
        with pytest.raises(UserError, match="The mask"):
            Masking(**settings)


def runs_of(picked):
    places = np.flatnonzero(np.pad(picked, ((0, 0), (0, 1))))
    return np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)


def long_rows(tokenizer, rows, length=1000):
    example = join(tokenizer, tokenizer.piece_ids(["a " * (length - 2)])[0])
    return lay_out([example], [[0]] * rows, length, 1)


@pytest.mark.parametrize(
    ("spec", "odds", "whole_fates"),
    [("spanbert", 0.2 * 0.8 ** np.arange(10), True), ("albert", [6, 3, 2], False)],
)
def test_spans_have_the_published_lengths_and_fates(tokenizer, spec, odds, whole_fates):
    scheme = wanted_masking(bert_jax.get_config(spec), Masking())
    batch = mask(long_rows(tokenizer, 200), tokenizer, scheme, 160, [0], np.arange(200))
    assert (batch["mlm_weights"].sum(1) == 150).all()
    runs = runs_of(chosen(batch))
    shares = np.bincount([len(run) for run in runs])[1:] / len(runs)
    # One span in each row is cut short, which is one in 40 of SpanBERT's.
    np.testing.assert_allclose(shares, np.divide(odds, np.sum(odds)), atol=0.015)
    hidden = np.pad(batch["token_ids"], ((0, 0), (0, 1))).ravel() == tokenizer.mask_id
    assert hidden.sum() / (200 * 150) == pytest.approx(0.8, abs=0.015)
    # In a vocabulary this small, a random token is now and then [MASK].
    mixed = np.mean([hidden[run].any() and not hidden[run].all() for run in runs])
    assert mixed < 0.01 if whole_fates else mixed > 0.1


@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=30), min_size=1, max_size=12),
    st.sampled_from([0.15, 0.4, 1.0]),
)
def test_spans_are_whole_words_and_depend_on_their_own_row(tokenizer, examples, rate):
    clean, scheme = packed(tokenizer, examples), Masking(rate, spans=(1, 1, 1), by_span=True)
    rows = np.arange(len(clean["token_ids"]))
    picked = chosen(mask(clean, tokenizer, scheme, 256, [1], rows))
    later = tokenizer.continues_word[clean["token_ids"]]
    assert (picked == np.roll(picked, 1, axis=1))[later].all()
    special = np.isin(clean["token_ids"], [tokenizer.cls_id, tokenizer.sep_id, tokenizer.pad_id])
    assert not picked[special].any()
    last = {key: value[-1:] for key, value in clean.items()}
    assert (chosen(mask(last, tokenizer, scheme, 256, [1], rows[-1:])) == picked[-1]).all()


def test_odds_make_a_token_that_much_likelier(tokenizer):
    (ids,) = tokenizer.piece_ids(["a b " * 4])
    clean, odds = lay_out([join(tokenizer, ids)], [[0]] * 4000, 10, 1), np.ones(len(tokenizer))
    odds[ids[1]] = 3
    batch = mask(clean, tokenizer, Masking(0.1), 1, [0], np.arange(4000), odds)
    assert np.mean(batch["mlm_labels"] == ids[1]) == pytest.approx(0.75, abs=0.02)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=30), st.integers(5, 60))
def test_ordered_pairs_are_neighbours_and_say_when_they_are_swapped(sentences, most):
    part = Part("", "", 0, np.cumsum(sentences), np.arange(sum(sentences)))
    for pair in ordered_pairs([part], most, random.Random(0)):
        first, second = (pair.b, pair.a) if pair.random_b else (pair.a, pair.b)
        assert len(first) + len(second) <= most and (len(second) or sum(sentences) == 1)
        assert (np.diff(np.concatenate([first, second])) > 0).all()


def test_half_of_the_ordered_pairs_are_swapped():
    part = Part("", "", 0, np.arange(1, 6001) * 5, np.arange(30_000))
    swapped = [pair.random_b for pair in ordered_pairs([part], 20, random.Random(0))]
    assert np.mean(swapped) == pytest.approx(0.5, abs=0.04)
