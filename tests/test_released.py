"""Released models against transformers' outputs and published figures."""

import jax
import numpy as np
import pytest
from support import REFERENCE, configure

import bert_jax
from bert_jax.data.packing import Example, lay_out
from bert_jax.model.heads import PretrainingModel

BASE = "google-bert/bert-base-uncased"
pytestmark = pytest.mark.usefixtures("hub")


def test_base_matches_transformers():
    bert, known = bert_jax.load(BASE), np.load(REFERENCE / "released.npz")
    examples = [Example(known[f"{i}/ids"], 99) for i in range(2)]
    batch = lay_out(examples, [[0, 1]], 32, 2)
    batch["mlm_places"] = batch["cls_places"]
    nsp = jax.nn.softmax(
        jax.jit(PretrainingModel(bert.config).apply)({"params": bert.params}, batch)[1]
    )
    np.testing.assert_allclose(nsp[0], [known["0/nsp"], known["1/nsp"]], atol=1e-4)

    for i, text in enumerate(known["texts"].tolist()):
        for candidates, ids, scores in zip(
            bert.fill_mask(text, 60), known[f"{i}/top_ids"], known[f"{i}/top_scores"], strict=True
        ):
            ours = {candidate.token: candidate.score for candidate in candidates}
            np.testing.assert_allclose(
                [ours[bert.tokenizer.vocab[j]] for j in ids], scores, atol=1e-4
            )
        plain = text.replace("[MASK]", "here")
        assert bert.tokenize(plain).ids == known[f"{i}/plain_ids"].tolist()
        np.testing.assert_allclose(bert.encode([plain])[0], known[f"{i}/hidden"], atol=1e-4)


def test_base_on_the_originals_records(real_data, tmp_path):
    records = real_data / "formats/tfrecord/tf_examples.tfrecord"
    settings = {"init": BASE, "mode": "eval", "data.dev": records, "train.batch_size": 20}
    dev = bert_jax.run(configure("base_tpu", settings), tmp_path)["dev"]
    assert (dev["mlm_loss"], dev["nsp_loss"]) == pytest.approx((3.07431, 0.48286), abs=1e-4)
    assert (dev["mlm_accuracy"], dev["nsp_accuracy"]) == pytest.approx((49.892, 88.333), abs=1e-3)


def test_the_fine_tuned_distilbert_gets_794_of_872(real_data, tmp_path):
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    settings = {"init": model, "mode": "eval", "data.dir": real_data / "glue"}
    dev = bert_jax.run(configure("glue:sst2", settings), tmp_path)["dev"]
    assert dev["accuracy"] == pytest.approx(100 * 794 / 872)
