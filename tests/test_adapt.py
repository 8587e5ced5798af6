"""Further pre-training on raw text, and masks that are drawn at read time."""

import itertools
import shutil

import numpy as np
import pytest
from support import REFERENCE, assert_trees_close, configure, flags, initial_source

import bert_jax
from bert_jax import paths
from bert_jax.config import checked
from bert_jax.data.masking import unmask
from bert_jax.main import main
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.pretraining import pretrain

pytestmark = pytest.mark.usefixtures("one_device")


@pytest.fixture
def adapting(corpus):
    return {
        "init": REFERENCE / "pretraining",
        "data.train": corpus,
        "data.max_length": 32,
        "data.dev_share": 0.2,
        "train.batch_size": 8,
        "train.steps": 20,
        "optimizer.learning_rate": 5e-3,
    }


def test_raw_text_trains_from_the_sources_own_loss(adapting, tmp_path):
    results = bert_jax.run(configure("adapt", adapting), tmp_path / "run")
    source = bert_jax.run(configure("adapt", adapting | {"mode": "eval"}), tmp_path / "eval")
    assert results["dev_at_start"] == source["dev"]
    assert results["dev"]["mlm_loss"] < source["dev"]["mlm_loss"] - 0.3
    assert "nsp_loss" in results["dev"]
    assert bert_jax.run(configure("adapt", adapting), tmp_path / "run") == results


def test_single_sentences_train_without_pairs_and_keep_every_head(adapting, corpus, tmp_path):
    text = shutil.copy(corpus, tmp_path / "lines.txt")
    settings = adapting | {"data.train": text, "data.document": "line", "train.steps": 2}
    assert "nsp_loss" not in bert_jax.run(configure("adapt", settings), tmp_path / "run")["dev"]
    after, before = (open_source(s).read_params() for s in (tmp_path / "run", adapting["init"]))
    assert_trees_close(after["nsp"], before["nsp"], atol=1e-3)
    text.write_text(corpus.read_text() + "A new line.\n")
    with pytest.raises(bert_jax.UserError, match="other contents"):
        bert_jax.run(configure("adapt", settings), tmp_path / "run")


def test_added_tokens_start_from_their_pieces_and_stay_with_the_model(adapting, tmp_path):
    (tmp_path / "words.txt").write_bytes("\ufeffCat\r\n\r\na\r\ndog\r\ncat\r\n".encode())
    settings = adapting | {"model.add_tokens": tmp_path / "words.txt", "train.steps": 1}
    bert_jax.run(configure("adapt", settings | {"optimizer.learning_rate": 0}), tmp_path / "run")
    old, new = bert_jax.load(adapting["init"]), bert_jax.load(tmp_path / "run")
    assert new.tokenizer.vocab == (*old.tokenizer.vocab, "cat", "dog")
    assert new.tokenize("A cat").tokens == ["[CLS]", "a", "cat", "[SEP]"]
    before, after = (np.asarray(b.params["encoder"]["tokens"]["embedding"]) for b in (old, new))
    np.testing.assert_array_equal(after[: len(old.tokenizer)], before[: len(old.tokenizer)])
    cat = after[new.tokenizer.vocab.index("cat")]
    np.testing.assert_allclose(cat, before[old.tokenize("cat").ids[1:-1]].mean(0), atol=1e-7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.train": ""}, "There is no text"),
        ({"data.max_length": 4096}, "data.max_length is 4096"),
        ({"model.add_tokens": "cat,covid-19"}, "could never occur"),
        ({"data.pairs": "nsp", "data.document": "line"}, "Set data.pairs=none"),
    ],
)
def test_a_mistake_ends_with_a_message(adapting, tmp_path, capsys, changes, message):
    assert main(flags("adapt", adapting | changes, tmp_path)) == 1
    assert message in capsys.readouterr().err


def test_redrawn_masks_keep_the_text_and_resume(pretraining, tmp_path):
    def batches(start, **changes):
        settings = pretraining | {f"data.{key}": value for key, value in changes.items()}
        config = checked(configure("tiny_cpu", settings))
        task = pretrain.build(config, initial_source(config), paths.absolute(tmp_path))
        return list(itertools.islice(task.batches(start), 3))

    stored, redrawn = batches(0), batches(0, redraw_masks=True)
    for old, new, more in zip(stored, redrawn, batches(0, mask_rate=0.4), strict=True):
        np.testing.assert_array_equal(unmask(old)["token_ids"], unmask(new)["token_ids"])
        assert old["mlm_weights"].sum() == new["mlm_weights"].sum()
        assert (old["mlm_places"] != new["mlm_places"]).any()
        assert more["mlm_weights"].sum() / (old["segment_ids"] > 0).sum() == pytest.approx(0.4, 0.1)
    assert_trees_close(batches(2, redraw_masks=True)[0], redrawn[2], atol=0)
