"""Byte-level BPE, the report on held-out text, and a model that changes its vocabulary."""

import json
import os
import pathlib
import random
import re
import subprocess
import unicodedata

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support import REFERENCE, WORDS, configure, random_params

import bert_jax
from bert_jax.cli import main
from bert_jax.families import preset
from bert_jax.heads.masked_lm import MaskedLM
from bert_jax.inference.bert import Bert
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.source import Source
from bert_jax.tasks.pretraining.new_tokens import with_vocabulary
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece

pytestmark = pytest.mark.usefixtures("one_device")

HINDI = ["किताब", "पानी"]


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("bpe"), random.Random(0)
    lines = (" ".join(rng.choices([*WORDS, *HINDI, "Cat"], k=6)) for _ in range(300))
    (folder / "text").write_text("\n".join(lines), "utf-8")
    command = ["vocab", str(folder / "text"), "--type=bpe", "--no-lowercase", "--size=303"]
    assert main([*command, f"--output={folder / 'vocab'}"]) == 0
    return folder / "vocab"


def test_common_words_become_single_tokens_with_their_case_and_their_vowel_signs(bpe):
    tokenizer = open_tokenizer(bpe)
    ids = tokenizer.word_ids([*WORDS, *HINDI, "Cat"])
    assert len(tokenizer) == 303 and {len(own) for own in ids} == {1}
    assert len({own[0] for own in ids}) == len(ids)


@given(st.text(st.characters(codec="utf-8")) | st.sampled_from(["a [MASK] b", " \n\t x  "]))
def test_any_text_comes_back_from_its_ids(bpe, text):
    ours, theirs = open_tokenizer(bpe), tokenizers.Tokenizer.from_file(str(bpe / "tokenizer.json"))
    (ids,) = ours.piece_ids([text])
    assert min(ids, default=9) >= len(SPECIAL_TOKENS)
    decoded = theirs.decode(ids)
    assert unicodedata.normalize("NFD", decoded) == unicodedata.normalize("NFD", text)


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_the_report_is_on_text_that_was_not_learnt_from(kind, tmp_path, capsys):
    # Each line has a word of its own, which is one token only if that line was learnt from.
    own = [a + b + c for a in "bcd" for b in "aeio" for c in "fghklmnp"]
    (tmp_path / "text").write_text("".join(f"the {word} {word}\n" for word in own))
    command = ["vocab", str(tmp_path / "text"), f"--type={kind}", "--held-out=0.25"]
    assert main([*command, "--size=999", f"--output={tmp_path / 'a'}"]) == 1
    most = re.search(r"only (\d+) distinct", capsys.readouterr().err)[1]
    assert main([*command, f"--size={most}", f"--output={tmp_path / 'b'}"]) == 0
    unseen = [len(ids) for ids in open_tokenizer(tmp_path / "b").word_ids(own) if len(ids) > 1]
    ratio = (len(unseen) + 2 * sum(unseen)) / (3 * len(unseen))
    assert 12 < len(unseen) < 36
    assert f"{3 * len(unseen)} words, {ratio:.2f} tokens per word" in capsys.readouterr().out


def source_with(tokenizer, **changes):
    shape = {"layers": 1, "width": 8, "heads": 2, "vocab_size": len(tokenizer)}
    config = preset("tiny", **shape | changes)
    return Source("old", config, tokenizer, lambda: random_params(MaskedLM(config)))


def rows_by_token(source):
    table = source.read_params()["encoder"]["tokens"]["embedding"]
    return dict(zip(source.tokenizer.vocab, table, strict=True))


def test_a_new_token_starts_from_the_old_pieces_in_either_direction(bpe):
    pieces = WordPiece([*SPECIAL_TOKENS, "cat", "d", "##og", "##at", "at", "o", "##o", "##n"], True)
    source, byte_level = source_with(pieces), open_tokenizer(bpe)
    old, new = rows_by_token(source), rows_by_token(with_vocabulary(source, byte_level))
    spelt = {"Ġcat": ["cat"], "ĠCat": ["cat"], "Ġdog": ["d", "##og"], "at": ["##at"], "o": ["##o"]}
    for token, parts in (spelt | {"[MASK]": ["[MASK]"], "z": ["[UNK]"]}).items():
        np.testing.assert_allclose(new[token], np.mean([old[x] for x in parts], 0), err_msg=token)

    source = source_with(byte_level)
    old, new = rows_by_token(source), rows_by_token(with_vocabulary(source, pieces))
    for token, before in {"cat": "Ġcat", "##at": "at", "##n": "n", "[SEP]": "[SEP]"}.items():
        np.testing.assert_array_equal(new[token], old[before], token)


def test_the_same_tokens_in_another_order_give_the_same_predictions():
    """RoBERTa's positions start after the id of padding, which moves here."""
    old = WordPiece([*SPECIAL_TOKENS, *WORDS], True)
    source = source_with(old, family="roberta", position_offset=1)
    moved = with_vocabulary(source, WordPiece(old.vocab[::-1], True))
    assert moved.config.position_offset == len(old)
    before, after = (Bert(x).fill_mask("a cat [MASK] on")[0] for x in (source, moved))
    assert {x.token: x.score for x in after} == pytest.approx({x.token: x.score for x in before})


@pytest.mark.slow
def test_a_model_goes_on_with_a_new_vocabulary_and_transformers_loads_it(bpe, corpus, tmp_path):
    keys = {"init": REFERENCE / "pretraining", "data.train": corpus, "data.max_length": 32}
    keys |= {"vocab": bpe, "train.batch_size": 8, "train.steps": 20, "data.dev_share": 0.2}
    with pytest.raises(bert_jax.UserError, match="set model.replace_vocab=true"):
        bert_jax.run(configure("adapt", keys), tmp_path / "run")
    keys |= {"model.replace_vocab": True, "optimizer.learning_rate": 5e-3}
    results = bert_jax.run(configure("adapt", keys), tmp_path / "run")
    assert results["dev"]["mlm_loss"] < results["dev_at_start"]["mlm_loss"] - 0.3
    assert bert_jax.run(configure("adapt", keys), tmp_path / "run") == results

    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    bert_jax.export(tmp_path / "run", tmp_path / "export")
    script, pair = pathlib.Path(__file__).with_name("peer_process.py"), ("Cat sat.", "पानी 水")
    (theirs,) = json.loads(subprocess.check_output([peer, script, *pair, tmp_path / "export"]))
    bert = bert_jax.load(tmp_path / "run")
    assert (theirs["ids"], theirs["problems"]) == (bert.tokenize(*pair).ids, [])
    np.testing.assert_allclose(bert.encode([pair])[0], theirs["hidden"], atol=1e-4)
