import bz2
import collections
import gzip
import json
import random
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.corpus import prepare as preparing
from bert_jax.corpus.documents import MAX_DOCUMENT_CHARACTERS, read_documents
from bert_jax.corpus.examples import sentence_pairs
from bert_jax.corpus.prepare import Recipe, prepare
from bert_jax.data import manifest, tfrecords
from bert_jax.weights.lookup import open_tokenizer

DOCUMENTS = [
    [f"Mr. Müller wrote the note number {i} of book {d} on a long and rainy day." for i in range(6)]
    for d in range(3)
]
BY_LINE = "\n\n".join(map("\n".join, DOCUMENTS)) + "\n"
WRAPPED = "\n\n".join(textwrap.fill(" ".join(document), 62) for document in DOCUMENTS)
ONE_BOOK = [sum(DOCUMENTS, [])]


def documents_of(tmp_path, content, counts=None):
    (tmp_path / "text").write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_documents(paths.find_files(tmp_path / "text"), counts))


def all_rows(split):
    batches = list(tfrecords.read_in_order([s.path for s in split.shards], split.shape, 4096))
    return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}


@pytest.mark.parametrize(
    ("content", "documents"),
    [
        (BY_LINE, DOCUMENTS),
        ("\ufeff\n" + BY_LINE.replace("\n", " \r\n"), DOCUMENTS),
        (BY_LINE.encode("latin-1"), DOCUMENTS),
        (BY_LINE.encode("utf-16"), DOCUMENTS),
        (gzip.compress(BY_LINE.encode()), DOCUMENTS),
        (bz2.compress(BY_LINE.encode()), DOCUMENTS),
        ("".join(json.dumps({"text": " ".join(d)}) + "\n" for d in DOCUMENTS), DOCUMENTS),
        ("".join(f'<doc id="1">\nTitle\n\n{" ".join(d)}\n</doc>\n' for d in DOCUMENTS), DOCUMENTS),
        ("\n\n".join(map(" ".join, DOCUMENTS)), ONE_BOOK),
        (WRAPPED, ONE_BOOK),
    ],
    ids=["lines", "crlf", "latin1", "utf16", "gzip", "bz2", "json", "wiki", "prose", "wrapped"],
)
def test_layouts_and_encodings(tmp_path, content, documents):
    assert documents_of(tmp_path, content) == documents


def test_licences_titles_and_entities_are_cleaned_and_counted(tmp_path):
    counts = collections.Counter()
    mark = "*** {} OF THIS PROJECT GUTENBERG EBOOK X ***"
    book = "\n".join(
        ["\ufeffA header.", mark.format("START"), WRAPPED, mark.format("END"), "Terms."]
    )
    assert documents_of(tmp_path, book.replace("\n", "\r\n"), counts) == ONE_BOOK
    wiki = '<doc id="1">\nOnly a title\n\n</doc>\n<doc id="2">\nT\n\nQ &amp; A.\n</doc>\n'
    assert documents_of(tmp_path, wiki, counts) == [["Q & A."]]
    assert sorted(v for k, v in counts.items() if k.startswith("dropped")) == [1, 4]


def test_one_long_line_is_cut_and_loses_nothing(tmp_path):
    documents = documents_of(tmp_path, "word " * 40_000)
    assert max(sum(map(len, document)) for document in documents) <= MAX_DOCUMENT_CHARACTERS
    assert sum(sentence.count("word") for d in documents for sentence in d) == 40_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "text has no text"),
        (b"\x89PNG\0\0", "line 1: has a NUL"),
        (gzip.compress(BY_LINE.encode())[:-20], "text cannot be read"),
        ("Привет, мир".encode("cp1251"), "line 1: the file is neither UTF-8 nor Latin-1"),
        (b'{"text": "a"}\n{"text": \n', "line 2: is not a JSON object"),
        (b'<doc id="1">\nTitle\nText', "truncated"),
        (BY_LINE.replace("\n", "\n\n").encode(), "one sentence.*meaningless"),
        (BY_LINE.replace("\n\n", "\n").encode(), "one document.*meaningless"),
    ],
    ids=["empty", "binary", "archive", "cyrillic", "json", "wiki", "blank lines", "one document"],
)
def test_bad_text_is_refused_with_its_cause(tmp_path, tokenizer, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=message):
        prepare([tmp_path / "text"], tokenizer, tmp_path / "out")
    assert not (tmp_path / "out" / "manifest.json").exists()


@given(
    st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=8), min_size=2, max_size=4),
    st.integers(5, 60),
)
def test_pairs_are_runs_of_their_documents(shapes, most):
    # A token is its document's number in thousands, plus its place there.
    documents = [
        [run.tolist() for run in np.split(1000 * d + np.arange(sum(sizes)), np.cumsum(sizes)[:-1])]
        for d, sizes in enumerate(shapes)
    ]
    for pair in sentence_pairs(documents, 0, most, random.Random(most)):
        assert pair.a and pair.b and len(pair.a) + len(pair.b) <= most
        assert (np.diff(pair.a) == 1).all() and (np.diff(pair.b) == 1).all()
        assert pair.a[-1] < 1000 and pair.a[-1] < pair.b[0]
        assert pair.random_b == (pair.b[0] >= 1000)


def statistics(rows, tokenizer):
    real = rows["mlm_weights"] > 0
    shown, labels = (
        np.take_along_axis(rows["token_ids"], rows["mlm_places"], 1)[real],
        rows["mlm_labels"][real],
    )
    assert not np.isin(labels, [tokenizer.cls_id, tokenizer.sep_id]).any()
    tokens, examples = (rows["segment_ids"] > 0).sum(), rows["example_weights"].sum()
    return {
        "length": tokens / examples,
        "masked": real.sum() / tokens,
        "[MASK]": np.mean(shown == tokenizer.mask_id),
        "kept": np.mean(shown == labels),
        "random B": rows["nsp_labels"].sum() / examples,
    }


def test_records_have_the_papers_shares_for_each_example(records, tokenizer):
    rows = all_rows(manifest.read_manifest(paths.absolute(records), tokenizer).train[0])
    found = statistics(rows, tokenizer)
    assert found["[MASK]"] == pytest.approx(0.8, abs=0.03)
    assert found["kept"] == pytest.approx(0.1, abs=0.03)
    assert rows["segment_ids"].max() == 2
    for r, slot in zip(*np.nonzero(rows["example_weights"]), strict=True):
        inside = rows["segment_ids"][r] == slot + 1
        assert rows["token_ids"][r, inside][[0, -1]].tolist() == [
            tokenizer.cls_id,
            tokenizer.sep_id,
        ]
        predictions = rows["mlm_weights"][r] @ inside[rows["mlm_places"][r]]
        assert predictions == max(1, round(0.15 * inside.sum()))


def test_wikipedia_gives_the_originals_statistics(real_data, tmp_path):
    """The original, on 5 MB of Wikipedia: length 114.4, 14.87% masked, 55.2% random B."""
    tokenizer = open_tokenizer(real_data / "formats/tfrecord/vocab.txt")
    prepare(
        [real_data / "pretrain/wikipedia/AA/wiki_0[0-4]"], tokenizer, tmp_path, Recipe((128,), 2, 0)
    )
    found = statistics(
        all_rows(manifest.read_manifest(paths.absolute(tmp_path), tokenizer).train[0]), tokenizer
    )
    print(found)
    assert found["length"] == pytest.approx(114.4, abs=4)  # The luck of a few long articles.
    assert found["masked"] == pytest.approx(0.1487, abs=0.0005)
    assert found["random B"] == pytest.approx(0.552, abs=0.025)
    assert (found["[MASK]"], found["kept"]) == pytest.approx((0.8, 0.1), abs=0.003)


def test_held_out_documents_are_in_no_training_pair(tmp_path, tokenizer):
    (tmp_path / "text").write_text("\n\n".join(f"{c} {c} {c}\n" * 6 for c in "abcdefghijkl"))
    prepare([tmp_path / "text"], tokenizer, tmp_path / "out", Recipe((16,), 3, 0.25))
    found = manifest.read_manifest(paths.absolute(tmp_path / "out"), tokenizer)
    train, dev = (set(all_rows(s[0])["mlm_labels"].ravel()) - {0} for s in (found.train, found.dev))
    assert (len(train), len(dev), train & dev) == (9, 3, set())


def test_workers_do_not_change_the_records_and_the_seed_does(
    corpus, tokenizer, tmp_path, monkeypatch
):
    monkeypatch.setattr(preparing, "_BUCKET_BYTES", 3000)

    def shards(name, seed, workers):
        prepare([corpus], tokenizer, tmp_path / name, Recipe((32,), 1, seed=seed), workers)
        return {file.name: file.read_bytes() for file in (tmp_path / name).glob("*.tfrecord")}

    alone = shards("one", 0, 1)
    assert len(alone) > 2
    assert shards("two", 0, 2) == alone != shards("other", 1, 1)


def test_a_folder_in_use_is_not_touched(corpus, records, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, message in (records, "already holds records"), (tmp_path, "is not empty"):
        assert main(["prepare", str(corpus), "--vocab", str(records), "--output", str(folder)]) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine"
