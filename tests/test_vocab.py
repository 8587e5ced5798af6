"""The flags of `bert-jax vocab` that choose and weigh its text."""

import itertools
import random

import pytest

from bert_jax.cli import main


@pytest.fixture
def learn(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def learn(*arguments):
        folder = next(folders)
        assert main(["vocab", *map(str, arguments), f"--output={folder}"]) == 0
        return (folder / "vocab.txt").read_text(encoding="utf-8").split()

    return learn


def test_weights_and_the_exponent_give_a_small_input_its_share(learn, tmp_path):
    # Two languages that differ only in their letters, and in that one has 16 times the text.
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdef", k=6)) for _ in range(100)]
    line = " ".join(word for rank, word in enumerate(words, 1) for _ in range(100 // rank)) + "\n"
    (tmp_path / "large").write_text(line * 16)
    (tmp_path / "small").write_text(line.translate(str.maketrans("abcdef", "uvwxyz")))

    def vocabulary(*flags):
        return learn(tmp_path / "large", tmp_path / "small", "--size=200", *flags)

    def small(*flags):
        return sum(token[-1] in "uvwxyz" for token in vocabulary(*flags))

    assert vocabulary("--weights=16,1") == vocabulary()
    assert vocabulary("--weights=4,1") == vocabulary("--exponent=0.5")
    assert vocabulary("--weights=1,1") == vocabulary("--exponent=0")
    assert small() < small("--exponent=0.5") < small("--exponent=0") < small("--weights=1,4")
    assert small("--exponent=0") == pytest.approx(100, abs=10)


def test_a_sample_is_that_share_of_whole_documents_from_all_over_the_text(learn, tmp_path):
    # Each document has two characters of its own, which are in the vocabulary if it was read.
    own = [(chr(0x4E00 + 2 * i), chr(0x4E01 + 2 * i)) for i in range(200)]
    common = " ".join(map("".join, itertools.product("abcdefghij", repeat=3)))
    (tmp_path / "text").write_text("".join(f"{a} {b} " * 20 + "\n\n" for a, b in own), "utf-8")
    (tmp_path / "filler").write_text("".join(f"{common} {i * 'b'}\n\n" for i in range(20)))

    def read(*flags):
        inputs = tmp_path / "text", tmp_path / "filler"
        tokens = set(learn(*inputs, "--document=line", "--size=500", *flags))
        assert all((a in tokens) == (b in tokens) for a, b in own)
        return [i for i, (a, _) in enumerate(own) if a in tokens]

    assert len(read()) == 200
    quarter = read("--sample=0.25")
    assert 35 < len(quarter) < 65 and quarter[0] < 20 and quarter[-1] > 180
    assert quarter == read("--sample=0.25")


def test_a_sample_that_misses_an_input_is_named(corpus, learn, tmp_path, messages):
    (tmp_path / "book").write_text("One document.\n")
    learn(corpus, tmp_path / "book", "--size=45", "--sample=0.2", "--weights=1,1")
    assert f"--sample drew no document of {tmp_path / 'book'}," in messages.text
    assert str(corpus) not in messages.text
