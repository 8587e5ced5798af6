"""From documents to records."""

import collections
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import WORDS, all_rows

from bert_jax import UserError, paths
from bert_jax.cli import main
from bert_jax.corpus import prepare as preparing
from bert_jax.corpus import shards
from bert_jax.corpus.examples import sentence_pairs, stretches
from bert_jax.corpus.parts import Part
from bert_jax.corpus.prepare import prepare
from bert_jax.corpus.recipe import Mixture, Recipe
from bert_jax.data import manifest, masking, tfrecords
from bert_jax.storage.locations import open_tokenizer

SHAPES = st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=8), min_size=2, max_size=4)


def numbered(shapes):
    """A token is its document's number in thousands, plus its place there."""
    return [
        Part(str(d), str(d), 0, np.cumsum(sizes), 1000 * d + np.arange(sum(sizes)))
        for d, sizes in enumerate(shapes)
    ]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("*.tfrecord")}


def read(folder, tokenizer):
    return manifest.read_manifest(paths.absolute(folder), tokenizer)


def letters(split, tokenizer):
    """How often each token occurs in the split's text."""
    rows = masking.unmask(all_rows(split))
    found = [tokenizer.vocab[i] for i in rows["token_ids"][rows["segment_ids"] > 0]]
    return collections.Counter(token for token in found if token.isalpha())


@given(SHAPES, st.integers(5, 60))
def test_pairs_are_runs_of_their_documents(shapes, most):
    for pair in sentence_pairs(numbered(shapes), most, random.Random(most)):
        assert len(pair.a) and len(pair.b) and len(pair.a) + len(pair.b) <= most
        assert (np.diff(pair.a) == 1).all() and (np.diff(pair.b) == 1).all()
        assert pair.random_b == (pair.b[0] // 1000 != pair.a[0] // 1000)
        assert pair.random_b or pair.a[-1] < pair.b[0]


@given(SHAPES, st.integers(5, 60))
def test_stretches_hold_every_token_once(shapes, most):
    found = [pair.a for pair in stretches(numbered(shapes), most, random.Random(most))]
    assert all(0 < len(a) <= most and a[-1] - a[0] == len(a) - 1 for a in found)
    assert np.concatenate(found).tolist() == [i for part in numbered(shapes) for i in part.ids]


def test_a_sentence_longer_than_a_row_is_not_lost():
    pairs = list(sentence_pairs(numbered([[900], [900]]), 40, random.Random(0)))
    assert len({int(i) for pair in pairs for i in (*pair.a, *pair.b)}) > 0.9 * 1800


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
    assert found["length"] == pytest.approx(114.4, abs=4)  # The luck of a few long articles.
    assert found["masked"] == pytest.approx(0.1487, abs=0.0005)
    assert found["random B"] == pytest.approx(0.552, abs=0.025)
    assert (found["[MASK]"], found["kept"]) == pytest.approx((0.8, 0.1), abs=0.003)


def test_rows_of_512_are_full_for_long_and_for_short_documents(real_data, tmp_path):
    tokenizer = open_tokenizer(real_data / "formats/tfrecord/vocab.txt")
    for name in "books/1342-0.txt", "wikipedia_newer":
        prepare([real_data / "pretrain" / name], tokenizer, tmp_path / name, Recipe((512,), 1, 0))
        assert (
            all_rows(read(tmp_path / name, tokenizer).train[0])["segment_ids"] > 0
        ).mean() > 0.98


def test_unpacked_records_are_tensorflows_own_bytes(corpus, tokenizer, tmp_path):
    prepare([corpus], tokenizer, tmp_path, Recipe((128,), 1, 0, packed=False))
    tf, (written,) = tfrecords.tensorflow(), tmp_path.glob("*.tfrecord")
    with tf.io.TFRecordWriter(str(tmp_path / "again")) as writer:
        for record in tf.data.TFRecordDataset(str(written)).as_numpy_iterator():
            example = tf.train.Example.FromString(record)
            assert set(example.features.feature["input_mask"].int64_list.value) <= {0, 1}
            writer.write(example.SerializeToString(deterministic=True))
    assert (tmp_path / "again").read_bytes() == written.read_bytes()
    assert tfrecords.read_shape(str(written)) == tfrecords.Shape(128, 20, 1)


def test_held_out_documents_and_their_copies_are_in_no_training_pair(
    tmp_path, tokenizer, monkeypatch
):
    monkeypatch.setattr("bert_jax.corpus.parts._PART_TOKENS", 16)
    monkeypatch.setattr("bert_jax.corpus.parts._ROWS_IN_PART", 0)
    documents = ["".join(f"{f'{c} ' * n}\n" for n in range(1, 8)) for c in "abcdefghijkl"]
    (tmp_path / "text").write_text("\n".join(documents * 2))
    summary = prepare([tmp_path / "text"], tokenizer, tmp_path / "out", Recipe((16,), 3, 0.125))
    found = read(tmp_path / "out", tokenizer)
    train, dev = (set(letters(split[0], tokenizer)) for split in (found.train, found.dev))
    assert (len(train), len(dev), train & dev) == (10, 2, set())
    assert summary["dropped: duplicate documents or parts"] == 12
    assert (summary["training tokens"], summary["held-out tokens"]) == (10 * 28, 2 * 28)


@pytest.mark.parametrize(
    ("mixture", "share"),
    [
        (Mixture(), 0.1),
        (Mixture(weights=(1, 3)), 0.75),
        (Mixture(exponent=0.7), 0.1**0.7 / (0.1**0.7 + 0.9**0.7)),
    ],
)
def test_inputs_are_mixed_and_shuffled(tmp_path, tokenizer, mixture, share):
    for letter, count in ("a", 900), ("b", 100):
        texts = (
            " ".join(letter if bit == "1" else f"{letter}." for bit in f"{i:010b}")
            for i in range(count)
        )
        (tmp_path / letter).write_text("\n\n".join(text.ljust(40, ".") for text in texts))
    recipe = Recipe((64,), 4, 0, nsp=False, mixture=mixture, dedup=False)
    prepare([tmp_path / "a", tmp_path / "b"], tokenizer, tmp_path / "out", recipe)
    split = read(tmp_path / "out", tokenizer).train[0]
    counts = letters(split, tokenizer)
    assert counts["b"] / counts.total() == pytest.approx(share, abs=0.01)
    is_b = masking.unmask(all_rows(split))["token_ids"][:, 1] == tokenizer.vocab.index("b")
    assert all(stretch.any() and not stretch.all() for stretch in np.array_split(is_b, 16))


def test_a_few_long_documents_are_held_out_in_parts(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("bert_jax.corpus.parts._PART_TOKENS", 16)
    monkeypatch.setattr("bert_jax.corpus.parts._ROWS_IN_PART", 0)
    lines = [" ".join(pair) for pair in itertools.product("efghijklmnopqr", repeat=2)]
    (tmp_path / "text").write_text("\n".join("".join(f"{c} {x}\n" for x in lines) for c in "abcd"))
    summary = prepare([tmp_path / "text"], tokenizer, tmp_path / "out", Recipe((16,), 1))
    assert 0 < summary["held-out tokens"] < 0.03 * summary["training tokens"]


def test_a_mixture_that_cannot_be_met_is_refused(corpus, tokenizer, tmp_path):
    (tmp_path / "few").write_text("a\nb")
    for weights, message in ((1,), "1 --weights for 2 inputs"), ((1, 1), "few has too little"):
        with pytest.raises(UserError, match=message):
            recipe = Recipe(mixture=Mixture(weights))
            prepare([corpus, tmp_path / "few"], tokenizer, tmp_path / "out", recipe)


def test_workers_chunks_and_beam_do_not_change_the_records_and_the_seed_does(
    corpus, tokenizer, tmp_path, monkeypatch
):
    from bert_jax.corpus import beam, shuffle

    monkeypatch.setattr(shuffle, "_BUCKET_TOKENS", 700)
    recipe = Recipe((16, 32), 2)
    summary = prepare([corpus], tokenizer, tmp_path / "one", recipe)
    monkeypatch.setattr("bert_jax.corpus.tokenized.CHUNK_CHARACTERS", 2000)
    assert prepare([corpus], tokenizer, tmp_path / "two", recipe, workers=2) == summary
    # DirectRunner would download a program.
    options = ["--runner=FnApiRunner"]
    assert beam.prepare([corpus], tokenizer, tmp_path / "beam", recipe, options) == summary
    prepare([corpus], tokenizer, tmp_path / "other", Recipe((16, 32), 2, seed=1))
    one, two, on_beam, other = (contents(tmp_path / n) for n in ("one", "two", "beam", "other"))
    assert len(one) > 10
    assert one == two == on_beam != other


def test_the_command_writes_the_same_records_on_beam(corpus, records, tmp_path, capsys):
    def command(output, *flags):
        common = [str(corpus), f"--vocab={records}", "--max-length=32", "--dupe-factor=1"]
        return main(["prepare", *common, "--seed=3", f"--output={tmp_path / output}", *flags])

    assert command("plain", "--workers=1") == 0
    plain = capsys.readouterr().out
    assert command("beam", "--beam=--runner=FnApiRunner --job_name 'two words'") == 0
    assert capsys.readouterr().out == plain.replace(str(tmp_path / "plain"), str(tmp_path / "beam"))
    assert contents(tmp_path / "plain") == contents(tmp_path / "beam") != {}
    for flags, message in [
        ("--project=p", "names no runner"),
        ("--runner=Mistyped", "Mistyped"),
        ("--runner='FnApiRunner", "quotation"),
    ]:
        assert command("none", f"--beam={flags}") == 1 and message in capsys.readouterr().err
    assert not (tmp_path / "none").exists()


def test_a_killed_prepare_goes_on_where_it_was(records, tokenizer, tmp_path, messages):
    rng = random.Random(0)
    text = "\n\n".join(
        "\n".join(" ".join(rng.choices(WORDS, k=6)) for _ in range(50)) for _ in range(30)
    )
    (tmp_path / "text").write_text(text)
    out, recipe = tmp_path / "out", Recipe((32,), 60)
    flags = [tmp_path / "text", "--vocab", records, "--output", out, "--workers=2"]
    process = subprocess.Popen(
        [
            sys.executable,
            "-m",
            "bert_jax",
            "prepare",
            *flags,
            "--max-length=32",
            "--dupe-factor=60",
        ],
        stdout=subprocess.PIPE,
    )
    while not (done := list(out.glob(".scratch/*/train-*.json"))):
        assert process.poll() is None
        time.sleep(0.002)
    process.kill()
    process.communicate(timeout=60)  # The workers hold the pipe, so this waits for their end too.
    assert not (out / "manifest.json").exists()
    assert main(["show", str(out)]) == 1
    first = out / done[0].with_suffix(".tfrecord").name
    written = first.stat().st_mtime_ns

    prepare([tmp_path / "text"], tokenizer, out, recipe)
    assert first.stat().st_mtime_ns == written and "read before" in messages.text
    prepare([tmp_path / "text"], tokenizer, tmp_path / "whole", recipe)
    assert contents(out) == contents(tmp_path / "whole")
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "whole"))


def test_a_mended_input_keeps_the_work_on_the_others(corpus, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("bert_jax.corpus.tokenized.CHUNK_CHARACTERS", 1000)
    monkeypatch.setattr(preparing, "CHUNK_CHARACTERS", 1000)
    (tmp_path / "more").write_text('{"text": "A cat. A dog."}\n{"text": oops}')
    arguments = [corpus, tmp_path / "more"], tokenizer, tmp_path / "out", Recipe((32,), 1)
    with pytest.raises(UserError, match="more, line 2"):
        prepare(*arguments)
    (tmp_path / "more").write_text('{"text": "A cat. A dog."}')
    seen, tokenize = [], preparing.tokenize_chunk
    monkeypatch.setattr(preparing, "tokenize_chunk", lambda *a: seen.append(a) or tokenize(*a))
    assert prepare(*arguments)["documents"] == 41
    assert len(seen) == 1


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_is_named_and_the_run_goes_on_later(
    corpus, records, tokenizer, tmp_path, monkeypatch
):
    def on_full_disk(path, batches):
        return tfrecords.write_shard(
            paths.absolute("/dev/full") if "002" in path.name else path, batches
        )

    recipe = Recipe((32,), dupe_factor=3, held_out=0.1)
    with monkeypatch.context() as patch, pytest.raises(UserError, match="002.tfrecord.*No space"):
        patch.setattr(shards, "write_shard", on_full_disk)
        prepare([corpus], tokenizer, tmp_path, recipe)
    assert not (tmp_path / "manifest.json").exists()
    prepare([corpus], tokenizer, tmp_path, recipe)
    assert contents(tmp_path) == contents(records)


def test_the_command_takes_the_objective_and_show_decodes_it(corpus, records, tmp_path, capsys):
    shutil.copy(corpus, tmp_path)
    flags = [
        "--no-nsp",
        "--whole-word",
        "--mask-rate=0.4",
        "--mask-shares=1,0,0",
        "--max-length=64",
    ]
    out = str(tmp_path / "inside the input")
    assert main(["prepare", str(tmp_path), "--vocab", str(records), "--output", out, *flags]) == 0
    stored = json.loads((tmp_path / out / "manifest.json").read_text())
    masking = {"rate": 0.4, "shares": [1, 0, 0], "whole_word": True, "spans": [], "by_span": False}
    assert stored["recipe"]["masking"] == masking
    assert main(["show", out, "--rows", "20"]) == 0
    shown = capsys.readouterr().out.split("must predict⟧")
    assert "40  documents" in shown[0] and "% fill of train rows of 64" in shown[0]
    assert "⟦[MASK]→c⟧ ⟦[MASK]→##a⟧ ⟦[MASK]→##t⟧" in shown[1]
    assert "⟦[MASK]→c⟧ ##a" not in shown[1] and "B is random" not in shown[1]


def test_a_folder_in_use_is_not_touched(corpus, records, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    for folder, message in (records, "already holds records"), (tmp_path, "is not empty"):
        assert main(["prepare", str(corpus), "--vocab", str(records), "--output", str(folder)]) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "mine"
