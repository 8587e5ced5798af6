import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import WORDS

from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.storage.locations import open_tokenizer
from bert_jax.text.files import read_tokenizer
from bert_jax.text.learn import learn_wordpiece
from bert_jax.text.wordpiece import SPECIAL_TOKENS, WordPiece

ALPHABET = "abAB éÉế\u0301ΣσςΑİ東,.$’\t\n\u00a0\u2028\u200b\u00ad\0\ufffd\ud800🙂"
PIECES = [*"abABéÉếeσςαΣΑiİ東,.$’\u0301", "ab", "aba"]
VOCAB = [*SPECIAL_TOKENS, *PIECES, *(f"##{piece}" for piece in PIECES)]


def by_the_rules(text, lowercase):
    """WordPiece as the original's documentation describes it, a character at a time."""
    kind = unicodedata.category
    kept = (
        c for c in text if c in "\t\n\r" or (kind(c) not in ("Cc", "Cf", "Cs") and c != "\ufffd")
    )
    text = " ".join("".join(kept).replace("東", " 東 ").split())
    if lowercase:
        text = "".join(c for c in unicodedata.normalize("NFD", text.lower()) if kind(c) != "Mn")
    tokens = []
    for word in "".join(f" {c} " if kind(c)[0] == "P" or c == "$" else c for c in text).split():
        pieces = []
        while word and "[UNK]" not in pieces:
            options = [("##" * bool(pieces) + word[:n], n) for n in range(len(word), 0, -1)]
            piece, n = next((o for o in options if o[0] in VOCAB), ("[UNK]", 0))
            pieces, word = [*pieces, piece], word[n:]
        tokens += ["[UNK]"] if "[UNK]" in pieces else pieces
    return tokens


@given(st.text(st.sampled_from(ALPHABET), max_size=20), st.booleans())
def test_tokens_follow_the_rules_and_offsets_stay_in_order(text, lowercase):
    tokenizer = WordPiece(VOCAB, lowercase)
    tokens = tokenizer.tokenize(text)
    assert tokens.tokens[1:-1] == by_the_rules(text, lowercase)
    assert tokenizer.piece_ids([text]) == [tokens.ids[1:-1]]
    offsets = tokens.offsets[1:-1]
    assert offsets == sorted(offsets)
    assert all(0 <= start < end <= len(text) for start, end in offsets)


def test_offsets_and_types_of_a_pair():
    tokens = WordPiece(VOCAB, True).tokenize("\ufeff ABÉ,", "🙂 b")
    assert tokens.tokens == ["[CLS]", "ab", "##e", ",", "[SEP]", "[UNK]", "b", "[SEP]"]
    assert tokens.offsets == [(0, 0), (2, 4), (4, 5), (5, 6), (0, 0), (0, 1), (2, 3), (0, 0)]
    assert tokens.type_ids == [0, 0, 0, 0, 0, 1, 1, 1]


def test_a_cased_model_keeps_accents_and_an_uncased_one_has_final_sigma():
    assert WordPiece(VOCAB, False).tokenize("Aế").tokens[1:-1] == ["A", "##ế"]
    assert WordPiece(VOCAB, True).tokenize("ΣΑΣ").tokens[1:-1] == ["σ", "##α", "##ς"]


def test_special_tokens_in_a_text_are_text(tokenizer):
    assert not {tokenizer.mask_id, tokenizer.sep_id} & set(
        tokenizer.tokenize("[MASK] [SEP]").ids[:-1]
    )


@pytest.mark.parametrize("model", ["bert-base-uncased", "bert-base-cased"])
def test_awkward_texts_get_the_originals_ids(model, hub, real_data):
    tokenizer = open_tokenizer(f"google-bert/{model}")
    cases = (real_data.parent / "reference" / "wordpiece.jsonl").read_text().splitlines()
    assert len(cases) > 10
    for case in map(json.loads, cases):
        assert tokenizer.tokenize(case["text"]).ids == case[model], case["text"]


def test_odd_lines_of_a_vocabulary_do_not_shift_ids(tmp_path):
    lines = [*SPECIAL_TOKENS, "\u2028", "a", "", "\x85", "a", "b"]
    (tmp_path / "vocab.txt").write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n").encode())
    tokenizer = read_tokenizer(paths.absolute(tmp_path))
    assert tokenizer.tokenize("a b").ids == [2, 9, 10, 3]
    tokenizer.save(paths.absolute(tmp_path))
    assert read_tokenizer(paths.absolute(tmp_path)).vocab == tuple(lines)


def test_casing_comes_from_the_key_then_the_record_then_the_vocabulary(tmp_path):
    folder = paths.absolute(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, "[unused0]", "a"]))
    assert read_tokenizer(folder).lowercase
    (tmp_path / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, "A"]))
    assert not read_tokenizer(folder).lowercase
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    assert read_tokenizer(folder).lowercase
    assert not read_tokenizer(folder, lowercase=False).lowercase


def test_a_file_that_is_no_vocabulary_is_named(corpus):
    with pytest.raises(UserError, match=r"text.txt.*lacks \[UNK\]"):
        open_tokenizer(corpus)


def test_a_learnt_vocabulary_has_its_size_and_the_common_words(corpus, tmp_path, capsys):
    command = ["vocab", str(corpus), "--size", "52", "--output", str(tmp_path)]
    assert main(command) == 0
    tokenizer = open_tokenizer(tmp_path)
    assert len(set(tokenizer.vocab)) == len(tokenizer) == 52
    assert len(tokenizer.piece_ids([" ".join(WORDS)])[0]) < 1.5 * len(WORDS)
    assert tokenizer.unk_id not in tokenizer.tokenize("Gloat. Rotted").ids
    assert main(command) == 1
    assert "is not empty" in capsys.readouterr().err


@pytest.mark.parametrize(("size", "message"), [(8, "Raise --size"), (5000, "Lower --size")])
def test_a_size_that_does_not_suit_the_text(size, message):
    with pytest.raises(UserError, match=message):
        learn_wordpiece(WORDS, size)
