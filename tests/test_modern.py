"""The families from MPNet on: against transformers, and through the product."""

import dataclasses
import os
import pathlib
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from jax.sharding import AbstractMesh, AxisType
from safetensors.numpy import load_file, save_file
from support import (
    REFERENCE,
    SMALL,
    abstract,
    assert_gradients_close,
    assert_trees_close,
    configure,
    random_params,
    source_on_tpu,
    write_table,
)

import bert_jax
from bert_jax import paths
from bert_jax.config import checked
from bert_jax.data.packing import Example, lay_out
from bert_jax.families import family_of, preset
from bert_jax.families.family import Exported
from bert_jax.heads.choices import MultipleChoice
from bert_jax.heads.classifier import Classifier
from bert_jax.heads.head import Head
from bert_jax.heads.masked_lm import MaskedLM, PretrainingModel
from bert_jax.heads.question_answering import QuestionAnswerer
from bert_jax.heads.registry import model_of
from bert_jax.heads.tagger import TokenClassifier
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.model.patterns import with_global_tokens
from bert_jax.model.roles import trainable
from bert_jax.planning.outline import outline
from bert_jax.runner import settings
from bert_jax.runner.start import given_params
from bert_jax.runtime import devices
from bert_jax.storage.export import export
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import ObjectiveState, Source, expected_params
from bert_jax.storage.tensor_names import Names
from bert_jax.tasks.pretraining import pretrain
from bert_jax.training import step

pytestmark = pytest.mark.usefixtures("one_device")

STORED = pathlib.Path(__file__).parent / "stored" / "805c30d" / "data"
MODELS = {
    "MaskedLM": MaskedLM,
    "SequenceClassification": lambda c: Classifier(c, 2),
    "MultipleChoice": lambda c: MultipleChoice(c, 1, "chooser"),
    "TokenClassification": lambda c: TokenClassifier(c, 2, "tagger"),
    "QuestionAnswering": lambda c: QuestionAnswerer(c),
}


@pytest.mark.slow
def test_random_models_match_transformers_in_every_head_and_in_gradients(tmp_path):
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    script = pathlib.Path(__file__).with_name("peer_families.py")
    subprocess.run([peer, script, tmp_path, REFERENCE / "pretraining/vocab.txt"], check=True)
    theirs, folders = np.load(tmp_path / "theirs.npz"), sorted(tmp_path.glob("*-*"))
    assert len(folders) == 58
    for folder in folders:
        source, head = open_source(folder), folder.name.partition("-")[2]
        ids = [theirs[f"{folder.name}/{n}/ids"] for n in (9, 403)]
        batch = lay_out([Example(x, len(x)) for x in ids], [[0, 1]], 420, 2)
        model, params = MODELS[head](source.config), source.read_params()

        def loss(params, model=model, batch=batch, head=head):
            logits = model.apply({"params": params}, batch | {"mlm_places": np.arange(412)[None]})
            logits = logits.T if head == "MaskedLM" else logits[0, :412]
            return jnp.sin(logits).sum(), logits

        # One head is enough for the encoder's gradients. Longformer's MLM has no global tokens.
        name = folder.name.partition("-")[0]
        has_gradient = head == ("SequenceClassification" if name == "longformer" else "MaskedLM")
        gradient, logits = jax.jit(jax.grad(loss, has_aux=True) if has_gradient else loss)(params)
        known = np.concatenate([theirs[f"{folder.name}/{n}/logits"].ravel() for n in (9, 403)])
        read = known > -1e5  # BigBird's head masks the question.
        np.testing.assert_allclose(np.ravel(logits)[read], known[read], 0, 2e-4, True, folder.name)
        if has_gradient:
            family, start = family_of(source.config), f"{folder.name}/gradient/"
            tensors = {
                family.respell_tensor(source.given.config, key.removeprefix(start)): theirs[key]
                for key in theirs
                if key.startswith(start)
            }
            wanted = flatten_dict(Names(family, set(params) - {"encoder"}).ours(tensors), sep="/")
            # Softmax cancels a key's bias, and the last layer's own keys reach no global token.
            wanted = {
                path: leaf
                for path, leaf in wanted.items()
                if abs(leaf).max() > 1e-5 and not path.endswith("key/bias")
            }
            if not source.config.own_decoder and "mlm/decoder" in wanted:  # They are tied.
                wanted["encoder/tokens/embedding"] = wanted.pop("mlm/decoder")
            ours = flatten_dict(gradient, sep="/")
            assert len(wanted) > 0.75 * len(ours), folder.name
            assert_gradients_close({path: ours[path] for path in wanted}, wanted, 2e-4)
        bert_jax.export(folder, tmp_path / "exports" / folder.name)
    subprocess.run([peer, script, tmp_path], check=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_modernbert_scans_and_mostly_padded_rows_stay_finite(dtype):
    config = preset("tiny", family="modernbert", layers=8, width=16, vocab_size=8, dtype=dtype)
    batch = lay_out([Example(np.arange(5), 5)], [[0], []], 400, 1)
    params, seeds = random_params(Encoder(config)), row_seeds(0, 0, 2)
    unrolled, scanned = (
        jax.jit(Encoder(dataclasses.replace(config, scan=x)).apply)(
            {"params": params}, batch, seeds
        )
        for x in (False, True)
    )
    assert np.isfinite(np.float32(scanned)).all()
    np.testing.assert_allclose(
        *(np.float32(x[0, :5]) for x in (scanned, unrolled)),
        atol=1e-4 if dtype == "float32" else 0.1,
    )


def test_modernberts_task_heads_start_from_its_pre_trained_head(tokenizer):
    config = preset("tiny", family="modernbert", width=16, vocab_size=64)
    params = random_params(MaskedLM(config))
    expected = expected_params(TokenClassifier(config, 2, "tagger"))
    given, absent = given_params(
        Source("own", config, tokenizer, params.copy), expected, (), "train"
    )
    assert absent == ["tagger"]
    assert (given["pooler"]["transform"]["kernel"] == params["mlm"]["transform"]["kernel"]).all()


@pytest.mark.parametrize(
    ("family", "spec", "fused"),
    [
        ("modernbert", "roberta", True),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("mpnet", "classify", False),
                ("longformer", "ner", True),
                ("longformer", "squad", False),
                ("big_bird", "classify", False),
                ("camembert", "classify", True),
                ("eurobert", "roberta", True),
                ("ultrabert", "roberta", True),
                ("nomic_bert", "classify", True),
                ("gte", "ner", True),
                ("deberta-v2", "classify", False),
            ]
        ),
    ],
)
def test_the_train_step_lowers_for_16_tpu_devices_at_8192_tokens(family, spec, fused):
    keys = {"model.family": family, "model.layers": 3, "model.max_positions": 8192}
    keys |= {"vocab": REFERENCE / "pretraining", "data.max_length": 8192}
    keys |= {"model.attention_dropout": 0, "train.batch_size": 16, "train.accumulation": 1}
    config = checked(configure(spec, keys | ({"data.raw_text": True} if spec == "roberta" else {})))
    task, (batch,) = outline(config, source_on_tpu(config), 16)
    assert batch["token_ids"].shape == (16, 8192)
    mesh = AbstractMesh((1, 16), devices.AXES, (AxisType.Auto,) * 2)
    state = step.abstract_state(task, optimizer := settings.optimizer(config, task))
    state = abstract(state, devices.state_shardings(mesh, state))
    train_step = jax.export.export(
        step.make_train_step(task, optimizer, mesh, state, 0, 1), platforms=["tpu"]
    )
    exported = train_step(state, abstract(batch, devices.by_rows(mesh)))
    text = exported.mlir_module()
    assert exported.nr_devices == 16 and ("tpu_custom_call" in text) == fused
    if family == "deberta-v2":  # It has all scores at once, and never one for each of the width.
        assert not re.search(r"(8192|16384)x(8192|16384)x(\d+x)*(64|768)x(f32|bf16)", text)
    else:
        assert not re.search(r"8192x8192x(f32|bf16)", text)


@pytest.mark.parametrize("name", ["mlm", "span", "electra", "lm", "distil"])
@pytest.mark.slow
def test_modernbert_has_a_gradient_for_every_weight_under_each_objective(
    name, pretraining, tokenizer, tmp_path
):
    direction = "left_to_right" if name == "lm" else "both"
    shape = preset("tiny", family="modernbert", width=16, vocab_size=64, direction=direction)
    source = Source("own", shape, tokenizer, objective=ObjectiveState(teacher=shape))
    config = checked(configure("tiny_cpu", pretraining | {"objective.name": name}))
    task = pretrain.build(config, source, paths.absolute(tmp_path))
    batch, rng = next(iter(task.batches(0))), np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape), step.abstract_params(task))

    def loss(own):
        metrics, _ = task.apply(params | own, batch, row_seeds(0, 0, 8))
        return sum(metrics[key][0] for key in task.losses)

    gradient = jax.jit(jax.grad(loss))(trainable(params, shape))
    assert all(0 < abs(leaf).max() < np.inf for leaf in jax.tree.leaves(gradient))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "spec", "exported"),
    [
        ("modernbert", "ner", "ModernBertForTokenClassification"),
        ("longformer", "squad", "LongformerForQuestionAnswering"),
        ("big_bird", "squad", "BigBirdForQuestionAnswering"),
    ],
)
def test_a_family_fine_tunes_and_predicts_the_same_from_its_export(
    family, spec, exported, tmp_path
):
    file = STORED / ("tags.conll" if spec == "ner" else "xquad/xquad.en.json")
    keys = {"vocab": REFERENCE / "pretraining", "data.train": file, "data.dev": file}
    keys |= {"model.family": family, "model.layers": 2, "model.width": 16, "train.steps": 2}
    bert_jax.run(configure(spec, keys | {"train.batch_size": 4}), tmp_path / "run")
    assert bert_jax.export(tmp_path / "run", tmp_path / "out") == exported
    trained, back = (bert_jax.load(tmp_path / name) for name in ("run", "out"))
    assert_trees_close(back.params, trained.params, atol=0)
    given = ["a cat" if spec == "ner" else ("who", "a cat sat")]
    assert back.predict(given) == trained.predict(given)
    assert back.attention("a b").weights.shape == (2, 1, 4, 4)


@pytest.mark.slow
def test_modernberts_tokenizer_gives_split_words_their_leading_space(hub):
    tokenizer = open_tokenizer("answerdotai/ModernBERT-base")
    words = ["Angela", "Merkel", "visited", "Paris"]
    ids = [i for word in tokenizer.word_ids(words) for i in word]
    assert ids == tokenizer.tokenize(" " + " ".join(words)).ids[1:-1]
    assert tokenizer.vocab[ids[-1]] == "ĠParis"


def test_a_roberta_classifier_may_still_hold_its_encoders_pooler(tmp_path):
    file = write_table(tmp_path / "t.csv", [["text", "label"], ["a cat", "x"], ["a dog", "y"]])
    keys = {"data.train": file, "data.dev": file, "model.family": "roberta", "train.steps": 1}
    bert_jax.run(configure("classify", SMALL | keys), tmp_path / "run")
    bert_jax.export(tmp_path / "run", tmp_path / "out")
    tensors = load_file(stored := tmp_path / "out" / "model.safetensors")
    for part in "weight", "bias":
        tensors[f"roberta.pooler.dense.{part}"] = tensors[f"classifier.dense.{part}"] + 1
    save_file(tensors, stored)
    trained, back = (bert_jax.load(tmp_path / name) for name in ("run", "out"))
    assert back.classify(["a cat"]) == trained.classify(["a cat"])


@pytest.mark.parametrize("family", ["modernbert", "longformer"])
def test_next_sentence_is_the_function_that_pre_training_fitted(family):
    config = preset("tiny", family=family, layers=1, width=16, vocab_size=8, max_positions=16)
    batch = lay_out([Example(np.arange(7), 4)], [[0]], 8, 1)
    batch["mlm_places"] = np.zeros((1, 1), np.int32)
    params = {"params": random_params(PretrainingModel(config))}
    _, trained = PretrainingModel(config).apply(params, batch)
    np.testing.assert_allclose(model_of(config, Head("nsp")).apply(params, batch), trained, 1e-5)


@pytest.mark.parametrize("ids", [[0, 5, 2, 6, 6, 2], [0, 5, 2, 2, 6, 6, 2]])
def test_a_whole_ending_is_global_after_one_separator_or_two(ids):
    batch = lay_out([Example(np.array(ids), 3)], [[0]], 8, 1)
    found = with_global_tokens(preset("tiny", family="longformer"), batch, "second")
    assert [i for i in found["global_places"][0] if i < 8] == list(range(ids.index(6), len(ids)))


@pytest.mark.parametrize(("pattern", "period"), [("GLLG", 3), ("GLGLG", 2), ("GLLGLLLG", 0)])
def test_a_students_layer_pattern_is_written_for_transformers_4_or_warned_of(pattern, period):
    config = preset("tiny", family="modernbert", layers=len(pattern))
    kinds = tuple(config.layer_kinds[each == "L"] for each in pattern)
    config, family = dataclasses.replace(config, layer_kinds=kinds), family_of(config)
    assert bool(family.caveat(Exported(config, "Model", 0, 1))) == (not period)
    assert family.write_config(config)["global_attn_every_n_layers"] == (period or len(pattern))


@pytest.mark.parametrize(
    ("family", "said"), [("longformer", "global_attention_mask"), ("mpnet", "position_ids")]
)
def test_an_export_says_what_transformers_needs_with_berts_vocabulary(
    family, said, tokenizer, tmp_path, messages
):
    config = preset("tiny", family=family, layers=1, width=16, vocab_size=64, max_positions=16)
    config = dataclasses.replace(config, position_offset=family_of(config).position_offset(0))
    params = random_params(TokenClassifier(config, 2, "span"))
    export(Source("own", config, tokenizer, params.copy), tmp_path)
    assert said in messages.text
