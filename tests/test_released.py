"""Released models against transformers' outputs and published figures."""

import jax
import numpy as np
import pytest
from reference import deberta, modern
from support import REFERENCE, configure

import bert_jax
from bert_jax.data.packing import Example, lay_out
from bert_jax.heads.masked_lm import PretrainingModel
from bert_jax.model.encoder import Encoder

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


def test_modernbert_matches_transformers_alone_and_packed():
    bert, known = bert_jax.load(modern.MODERNBERT), np.load(REFERENCE / "modern.npz")
    ids = [bert.tokenize(text).ids for text in modern.TEXTS]
    assert ids == [known[f"{i}/ids"].tolist() for i in range(3)]
    batch = lay_out([Example(np.array(x), len(x)) for x in ids], [[0, 1, 2]], 2560, 3)
    (row,) = jax.jit(Encoder(bert.config).apply)({"params": bert.params["encoder"]}, batch)
    packed = [row[batch["segment_ids"][0] == i + 1] for i in range(3)]
    for i, states in [*enumerate(packed), *enumerate(bert.encode(modern.TEXTS[1:2]), 1)]:
        errors = np.abs(states[:, :: modern.EVERY] - known[f"{i}/states"])
        # On the longest text, transformers' own eager and SDPA attention differ by 3e-3.
        assert errors.max() < (1e-2 if i == 2 else 1e-3) and errors.mean() < 2e-5
    (found,) = bert.fill_mask(modern.GAP, 3)
    assert [c.token for c in found] == [bert.tokenizer.spelling(i) for i in known["gap_ids"]]
    np.testing.assert_allclose([c.score for c in found], known["gap_scores"], atol=1e-4)


def test_deberta_matches_transformers_alone_and_packed():
    bert, known = bert_jax.load(deberta.NAME), np.load(REFERENCE / "deberta.npz")
    ids = [bert.tokenize(*pair).ids for pair in deberta.PAIRS]
    assert ids == [known[f"{i}/ids"].tolist() for i in range(3)]
    batch = lay_out([Example(np.array(x), len(x)) for x in ids], [[0, 1, 2]], 768, 3)
    (row,) = jax.jit(Encoder(bert.config).apply)({"params": bert.params["encoder"]}, batch)
    for i, (pair, found) in enumerate(
        zip(deberta.PAIRS, bert.classify(deberta.PAIRS), strict=True)
    ):
        for states in row[batch["segment_ids"][0] == i + 1], bert.encode([pair])[0]:
            np.testing.assert_allclose(states[:, :: deberta.EVERY], known[f"{i}/states"], 0, 2e-4)
        np.testing.assert_allclose(list(found.scores.values()), known[f"{i}/scores"], 0, 2e-4)


def test_all_mpnet_matches_sentence_transformers():
    with pytest.warns(match="truncated to 384"):
        found = bert_jax.load(modern.MPNET).embed(modern.TEXTS)
    np.testing.assert_allclose(found, np.load(REFERENCE / "modern.npz")["vectors"], atol=1e-4)
