"""Fine-tuning from a teacher, on unlabelled text too, and into fewer layers."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax
from support import DISTINCT, REFERENCE, SMALL, WORDS, build_task, configure, write_table

import bert_jax
from bert_jax import UserError, core
from bert_jax.tasks.common import losses

pytestmark = pytest.mark.usefixtures("one_device")

LABELS = [f"class{i % 3}" for i in range(len(DISTINCT))]


@pytest.fixture(scope="module")
def other_vocabulary(tmp_path_factory):
    """The same pieces under other ids, and whole words too."""
    pieces = (REFERENCE / "pretraining" / "vocab.txt").read_text().split()
    file = tmp_path_factory.mktemp("vocabulary") / "pieces.txt"
    file.write_text("\n".join(dict.fromkeys([*reversed(pieces), *WORDS])))
    return file


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("teacher"), list(zip(DISTINCT, LABELS, strict=True))
    bert_jax.run(configure("classify", SMALL), folder, train=rows, dev=rows)
    return folder


def test_a_student_learns_what_only_its_teacher_knows(
    teacher, other_vocabulary, tmp_path, messages
):
    """It has labels for four texts, and none of the third class."""
    rows = [["text", "label"], *zip(DISTINCT, LABELS, strict=True)]
    train = write_table(tmp_path / "train.csv", [rows[i] for i in (0, 1, 2, 4, 5)])
    dev = write_table(tmp_path / "dev.csv", [rows[0], rows[-1]])
    (tmp_path / "more.txt").write_text("\n\n".join(text.upper() for text in DISTINCT))
    keys = {"vocab": other_vocabulary, "objective.teacher": teacher, "data.train": train}
    keys |= {"data.dev": dev, "data.unlabelled": tmp_path / "more.txt"}
    results = bert_jax.run(config := configure("classify", SMALL | keys), tmp_path / "run")
    assert "5 unlabelled texts are left out" in messages.text and results["dev"]["overlap"] == 0
    found = bert_jax.load(tmp_path / "run").classify(DISTINCT[:-1])
    assert [each.label for each in found] == LABELS[:-1]
    messages.clear()
    assert bert_jax.run(config, tmp_path / "run") == results and "labelling" not in messages.text


def test_a_taggers_targets_are_its_teachers_word_for_word(other_vocabulary, tmp_path):
    teacher = bert_jax.load(REFERENCE / "tagger")
    (tmp_path / "train.conll").write_text(f"cat\t{teacher.labels[0]}\ndog\t{teacher.labels[1]}\n")
    (tmp_path / "more.txt").write_text(text := "the cat sat on a log")
    keys = {"objective.teacher": REFERENCE / "tagger", "data.unlabelled": tmp_path / "more.txt"}
    keys |= {"data.train": tmp_path / "train.conll", "data.dev_share": 0, "train.steps": 1}
    keys |= {"objective.temperature": 1, "vocab": other_vocabulary, "train.batch_size": 2}
    tasks = []

    def build(config, source, workdir):
        tasks.append(core.build_task(config, source, workdir))
        return tasks[-1]

    bert_jax.run(configure("ner", SMALL | keys), tmp_path / "run", build=build)
    batch = next(tasks[-1].batches(0))
    (targets,) = batch["labels"][(batch["example_ids"] == 1) & (batch["example_weights"] > 0)]
    tokens, kernel = teacher.tokenize(text), teacher.params["tagger"]
    firsts = [i for i, token in enumerate(tokens.tokens) if token[0] not in "#["]
    logits = teacher.encode([text])[0][firsts] @ kernel["kernel"] + kernel["bias"]
    assert len(tokens.ids) > 8 and not targets[7:].any() and not targets[0].any()
    np.testing.assert_allclose(targets[1:7], softmax(logits, 1), atol=1e-3)


def test_the_loss_is_cross_entropy_at_the_temperature():
    rng = np.random.default_rng(0)
    logits, targets = rng.normal(size=(2, 3, 4)), rng.dirichlet(np.ones(4), (2, 3))
    batch = {"labels": targets, "example_weights": np.ones((2, 3))}
    (total, count), _ = losses.taught(losses.classes, 2.0, logits, batch)
    assert total / count == pytest.approx(-(targets * log_softmax(logits / 2, -1)).sum() / 6, 1e-5)


def test_fewer_layers_are_the_lowest_ones(tmp_path):
    keys = {"init": REFERENCE / "pretraining", "model.keep_layers": 1, "train.steps": 1}
    rows = list(zip(DISTINCT, LABELS, strict=True))
    config = configure("classify", keys | {"train.freeze_encoder": True})
    bert_jax.run(config, tmp_path / "run", train=rows)
    bert_jax.export(tmp_path / "run", tmp_path / "out")
    (whole,) = bert_jax.load(REFERENCE / "pretraining").encode(["a cat"], layers=1)
    np.testing.assert_allclose(bert_jax.load(tmp_path / "out").encode(["a cat"])[0], whole, 0, 1e-5)
    with pytest.raises(UserError, match="keep_layers is 3, and .* has 2"):
        bert_jax.run(configure("classify", keys | {"model.keep_layers": 3}), tmp_path, train=rows)


def test_a_teacher_that_does_not_fit_is_refused(teacher, tmp_path):
    table = write_table(tmp_path / "t.csv", [["text", "label"], ["a", "class0"], ["b", "other"]])
    for keys, cause in (
        ({"objective.teacher": teacher}, "the data has 'other'"),
        ({"objective.teacher": REFERENCE / "pretraining"}, "has no classifier"),
        ({"data.unlabelled": table}, "Set objective.teacher"),
    ):
        with pytest.raises(UserError, match=cause):
            build_task("classify", keys | {"data.train": table}, tmp_path)
