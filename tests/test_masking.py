import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_jax import UserError
from bert_jax.data.masking import Masking, mask, unmask
from bert_jax.data.packing import join, lay_out, pack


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
