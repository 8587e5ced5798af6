import itertools
import queue
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bert_jax import UserError, paths
from bert_jax.data import manifest, stream, tfrecords
from bert_jax.data.batching import Batcher
from bert_jax.data.packing import Example, fitted_lengths, pack
from bert_jax.data.tfrecords import Shape, Shard, Split
from bert_jax.text.wordpiece import WordPiece


def write_originals(path, numbers, predictions=5, first_id=2):
    """Records as Google's script lays them out, each known by its second token."""
    tf = tfrecords.tensorflow()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for number in numbers:
            lists = {
                "input_ids": [first_id, number, 3, 4, 3, 0],
                "input_mask": [1, 1, 1, 1, 1, 0],
                "segment_ids": [0, 0, 0, 1, 1, 0],
                "masked_lm_positions": [3] + [0] * (predictions - 1),
                "masked_lm_ids": [7] + [0] * (predictions - 1),
                "next_sentence_labels": [1],
            }
            features = {k: {"int64_list": {"value": v}} for k, v in lists.items()}
            features["masked_lm_weights"] = {"float_list": {"value": [1] + [0] * (predictions - 1)}}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return path


def survey(folder, tokenizer):
    return manifest.survey(
        paths.find_files(folder / "*.tfrecord"), tokenizer, paths.absolute(folder / "n.json")
    )


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbered")
    bounds = itertools.pairwise([0, 700, 701, 1200])
    files = [(write_originals(folder / str(a), range(a, b)), b - a) for a, b in bounds]
    return Split(Shape(6, 5, 1), tuple(Shard(str(file), rows, 0) for file, rows in files))


def order(split, start, stop, seed=0, batch_size=12):
    return [
        b["token_ids"][:, 1].tolist()
        for b in stream.training_batches(split, batch_size, seed, start, stop)
    ]


def test_an_epoch_has_every_record_once_and_the_next_has_other_batches(numbered):
    batches = order(numbered, 0, 200)
    for epoch in batches[:100], batches[100:]:
        assert sorted(sum(epoch, [])) == list(range(1200))
    assert len(set(map(frozenset, batches))) == 200
    assert order(numbered, 0, 2, seed=1) != batches[:2]


def test_a_resumed_stream_is_the_unbroken_one(numbered):
    whole = order(numbered, 0, 520)
    for start in (5, 90, 199, 450):
        assert order(numbered, start, start + 20) == whole[start : start + 20]


@pytest.mark.parametrize("rows", [[0, 1, 2], [4, 5, 10, 11], [7]])
def test_a_host_gets_its_rows_of_the_same_batches(numbered, rows):
    own = stream.training_batches(numbered, 12, 0, 95, 105, np.array(rows))
    assert [b["token_ids"][:, 1].tolist() for b in own] == np.array(order(numbered, 95, 105))[
        :, rows
    ].tolist()


def test_a_host_opens_only_its_own_files_however_late_it_resumes(tmp_path):
    files = [write_originals(tmp_path / str(i), [i] * 10) for i in range(4)]
    split = Split(Shape(6, 5, 1), tuple(Shard(str(file), 10, 0) for file in files))
    late = 10**9
    own = order(split, late, late + 1, batch_size=4)[0][2]
    for file in set(files) - {files[own]}:
        file.unlink()
    batches = stream.training_batches(split, 4, 0, late, late + 10, np.array([2]))
    assert [batch["token_ids"][0, 1] for batch in batches] == [own] * 10


def test_fewer_records_than_lanes(tmp_path):
    split = Split(Shape(6, 5, 1), (Shard(str(write_originals(tmp_path / "few", range(3))), 3, 0),))
    batches = order(split, 0, 30, batch_size=8)  # More epochs than one plan holds.
    assert np.bincount(sum(batches, [])).tolist() == [80, 80, 80]
    assert order(split, 22, 26, batch_size=8) == batches[22:26]


def test_the_originals_records_bring_their_shape_and_are_counted_once(
    tmp_path, tokenizer, monkeypatch
):
    write_originals(tmp_path / "a.tfrecord", range(9))
    split = survey(tmp_path, tokenizer)
    assert (split.shape, split.rows) == (Shape(6, 5, 1), 9)
    batch = next(stream.training_batches(split, 1, 0, 0, 1))
    assert batch["positions"].tolist() == [[0, 1, 2, 3, 4, 0]]
    assert batch["type_ids"].tolist() == [[0, 0, 0, 1, 1, 0]]
    assert batch["nsp_labels"].tolist() == batch["example_weights"].tolist() == [[1]]
    monkeypatch.setattr(manifest, "read_in_order", None)
    assert survey(tmp_path, tokenizer) == split


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: write_originals(path, [1], predictions=10), "predictions=10"),
        (lambda path: write_originals(path, [58]), "outside 0 to 57"),
        (lambda path: write_originals(path, [1], first_id=9), r"start with \[CLS\]"),
        (
            lambda path: path.write_bytes(write_originals(path, [1, 2]).read_bytes()[:-9]),
            "truncated",
        ),
        (lambda path: path.write_text("This is some text, and no record."), "not an uncompressed"),
        (lambda path: path.touch(), "no records"),
    ],
)
def test_an_odd_shard_is_named(tmp_path, tokenizer, spoil, message):
    write_originals(tmp_path / "a.tfrecord", range(3))
    spoil(tmp_path / "b.tfrecord")
    with pytest.raises(UserError, match=f"b.tfrecord.*{message}"):
        survey(tmp_path, tokenizer)


def test_damage_to_prepared_records_is_named(records, tokenizer, tmp_path):
    folder = paths.absolute(shutil.copytree(records, tmp_path / "copy"))
    split = manifest.read_manifest(folder, tokenizer).train[0]
    with pytest.raises(UserError, match="another vocabulary"):
        manifest.read_manifest(folder, WordPiece(tokenizer.vocab[::-1], True))

    shard = folder / "train-32-00000-001.tfrecord"
    content = shard.read_bytes()
    shard.write_bytes(content[:500] + b"damage" + content[506:])
    with pytest.raises(UserError, match=f"{shard.name} is truncated, damaged"):
        list(stream.training_batches(split, 8, 0, 0, 200))
    shard.write_bytes(content[:-1])
    with pytest.raises(UserError, match=f"{shard.name} is truncated or changed"):
        manifest.read_manifest(folder, tokenizer)
    paths.write_json(folder / "manifest.json", {"format_version": 2})
    with pytest.raises(UserError, match="format version 2"):
        manifest.read_manifest(folder, tokenizer)


@pytest.fixture
def many_files(tmp_path):
    files = [write_originals(tmp_path / str(n), range(600)) for n in range(8)]
    return Split(Shape(6, 5, 1), tuple(Shard(str(file), 600, 0) for file in files))


@pytest.mark.parametrize(
    ("kind", "message", "most_searched"),
    [
        ("UnavailableError", "could not be read .UnavailableError: outage", 0),
        ("PermissionDeniedError", "every host may read it", 0),
        ("DataLossError", "outage", 2),
    ],
)
def test_a_failed_read_does_not_make_a_host_read_the_whole_corpus(
    many_files, monkeypatch, kind, message, most_searched
):
    error, searched = getattr(tfrecords.tensorflow().errors, kind), []

    def fail(*_):
        raise error(None, None, "outage")

    monkeypatch.setattr(stream, "parse", fail)
    monkeypatch.setattr(stream, "read_in_order", lambda files, *_: searched.extend(files) or ())
    with pytest.raises(error if most_searched else UserError, match=message):
        order(many_files, 0, 10, batch_size=2)
    assert len(searched) == most_searched


def test_a_file_that_cannot_be_reached_is_not_called_damaged(tmp_path):
    with pytest.raises(UserError, match="gone could not be read .NotFoundError"):
        list(tfrecords.read_in_order([str(tmp_path / "gone")], Shape(6, 5, 1), 8))


def test_reading_starts_no_tuner_whose_thread_could_outlast_a_phase(numbered, monkeypatch):
    dataset, options = tfrecords.tensorflow().data.Dataset, []
    real = dataset.as_numpy_iterator
    monkeypatch.setattr(
        dataset, "as_numpy_iterator", lambda self: options.append(self.options()) or real(self)
    )
    order(numbered, 0, 1)
    assert [each.autotune.enabled for each in options] == [False]


def test_a_lane_opens_its_next_file_before_a_step_needs_it(many_files, monkeypatch):
    tf, opened = tfrecords.tensorflow(), queue.SimpleQueue()
    real = tf.data.TFRecordDataset

    def noting(file, **options):
        return real(tf.numpy_function(lambda x: opened.put(x) or x, [file], tf.string), **options)

    monkeypatch.setattr(tf.data, "TFRecordDataset", noting)
    batches = stream.training_batches(many_files, 1, 0, 0, 1000)
    assert len(list(itertools.islice(batches, 590))) == 590  # The first file has 10 more.
    assert opened.get(timeout=30) != opened.get(timeout=30)


@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 4)), min_size=1, max_size=50),
    st.integers(1, 5),
)
def test_packing_keeps_every_example_and_every_limit(examples, slots):
    lengths, costs = zip(*examples, strict=True)
    rows = pack(lengths, 20, slots, costs, budget=4)
    assert sorted(sum(rows, [])) == list(range(len(examples)))
    for row in rows:
        assert len(row) <= slots
        assert sum(lengths[i] for i in row) <= 20
        assert sum(costs[i] for i in row) <= 4


@given(st.integers(0, 40), st.integers(0, 40), st.integers(2, 60))
def test_a_pair_is_cut_from_its_longer_side(a, b, most):
    fitted = fitted_lengths(a, b, most)
    while a + b > most:
        a, b = (a - 1, b) if a > b else (a, b - 1)
    assert fitted == (a, b)


def test_fine_tuning_batches_are_full_resumable_and_of_few_shapes():
    examples = [
        Example(np.ones(n, np.int32), n) for n in np.random.RandomState(0).randint(3, 40, 200)
    ]

    def drawn(slots, start, count):
        batches = list(
            itertools.islice(Batcher(examples, np.arange(200), 16, slots).training(start), count)
        )
        return [sorted(b["labels"][b["example_weights"] > 0]) for b in batches], batches

    labels, batches = drawn(64, 0, 25)
    assert np.bincount(sum(labels, [])).tolist() == [2] * 200
    assert drawn(1, 0, 25)[0] == labels
    assert drawn(64, 11, 3)[0] == labels[11:14]
    assert len({batch["token_ids"].shape for batch in batches}) <= 5
    costly = Batcher(examples, np.arange(200), 16, 64).training(0, compile_cost=1000)
    assert len({batch["token_ids"].shape for batch in itertools.islice(costly, 25)}) == 1
    assert (
        np.mean([np.mean(batch["segment_ids"] > 0) for batch in batches]) > 0.7
    )  # Unpacked: 0.44.
