"""The family's checkpoints and tokenizers, in and out, against transformers."""

import json
import os
import pathlib
import pickle
import subprocess

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from reference.family import EVERY, RELEASED, TEXTS
from support import REFERENCE, WORDS, assert_trees_close, configure

import bert_jax
from bert_jax import UserError, core, paths
from bert_jax.data.packing import join, lay_out
from bert_jax.families import FAMILIES, preset
from bert_jax.heads.choices import MultipleChoice
from bert_jax.heads.classifier import Classifier
from bert_jax.heads.masked_lm import MaskedLM, PretrainingModel
from bert_jax.heads.tagger import TokenClassifier
from bert_jax.objectives.electra import Detector
from bert_jax.storage.export import export
from bert_jax.storage.locations import open_tokenizer
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source, expected_params
from bert_jax.text.subwords import Subwords

pytestmark = pytest.mark.usefixtures("one_device")

KNOWN = np.load(REFERENCE / "family.npz")
PAIR = ("the cat sat.", "a dog ran")


def texts():
    return [text if len(text) == 2 else text[0] for text in TEXTS]


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_model_matches_transformers(hub, name):
    bert = bert_jax.load(name)
    for i, (text, packed) in enumerate(zip(texts(), bert.encode(texts()), strict=True)):
        assert bert.tokenize(*TEXTS[i]).ids == KNOWN[f"{name}/{i}/ids"].tolist()
        np.testing.assert_allclose(packed[:, ::EVERY], KNOWN[f"{name}/{i}/states"], atol=1e-4)
        if i == 0:
            np.testing.assert_allclose(bert.encode([text])[0], packed, atol=1e-4)
    (found,) = bert.fill_mask("The capital of France is [MASK].", 3)
    assert [c.token for c in found] == [
        bert.tokenizer.spelling(i) for i in KNOWN[f"{name}/gap_ids"]
    ]
    np.testing.assert_allclose([c.score for c in found], KNOWN[f"{name}/gap_scores"], atol=1e-4)


def test_electra_matches_transformers():
    bert = bert_jax.load(REFERENCE / "electra")
    for i, states in enumerate(bert.encode(texts())):
        np.testing.assert_allclose(states, KNOWN[f"electra/{i}/states"], atol=1e-4)
        logits = Detector(bert.config).apply({"params": bert.params["detector"]}, states)
        np.testing.assert_allclose(logits, KNOWN[f"electra/{i}/logits"], atol=1e-4)


@pytest.mark.parametrize("name", RELEASED[:3])
def test_special_tokens_in_a_text_stay_text(hub, name):
    tokenizer = pickle.loads(pickle.dumps(open_tokenizer(name)))  # As prepare's workers get it.
    special = {tokenizer.pad_id, tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id}
    text = "a <s> b</s> <mask><pad> [SEP] [MASK] \ud800 end"
    tokens = tokenizer.tokenize(text)
    assert not special & set(tokens.ids[1:-1])
    assert text[slice(*tokens.offsets[-2])] == "end"
    words = [
        text[w.start : w.end] for text in ["Zürich's (old) town"] for w in tokenizer.split(text)
    ]
    assert words == ["Zürich", "'", "s", "(", "old", ")", "town"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "deberta"}, "model_type is 'deberta'"),
        ({"model_type": "deberta-v2"}, "relative_attention"),
        ({"model_type": "albert", "num_hidden_groups": 2}, "num_hidden_groups"),
        ({"model_type": "roberta", "hidden_act": "gelu_new"}, "hidden_act"),
    ],
)
def test_another_architecture_is_refused_by_name(tmp_path, change, named):
    theirs = json.loads((REFERENCE / "electra" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(theirs | change))
    with pytest.raises(UserError, match=named):
        bert_jax.load(tmp_path)


@pytest.fixture(scope="module")
def bytes_tokenizer():
    """RoBERTa's kind, of 300 pieces."""
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(
        [" ".join(WORDS)] * 3, 300, special_tokens=special, show_progress=False
    )
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return Subwords(backend.to_str())


MODELS = {
    "ForMaskedLM": MaskedLM,
    "ForSequenceClassification": lambda c: Classifier(c, 3),
    "ForMultipleChoice": lambda c: MultipleChoice(c, 1, "chooser"),
    "ForTokenClassification": lambda c: TokenClassifier(c, 3, "tagger"),
    "ForQuestionAnswering": lambda c: core.QuestionAnswerer(c),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory, tokenizer, bytes_tokenizer):
    """Each family with each head: the folder, the source and the model."""
    root, found, rng = tmp_path_factory.mktemp("exports"), [], np.random.default_rng(0)
    for family in [*FAMILIES][1:]:
        own = bytes_tokenizer if family in ("roberta", "longformer") else tokenizer
        shape = {"width": 16, "heads": 2, "vocab_size": len(own), "max_positions": 32}
        shape |= {"layers": 3} if family == "ultrabert" else {}  # A whole turn of its kinds.
        shape |= {"position_offset": FAMILIES[family].position_offset(own.pad_id)}
        shape |= {"embedding_width": 8} if family in ("albert", "electra") else {}
        config = preset("tiny", family=family, **shape)
        kinds = MODELS | ({"ForPreTraining": PretrainingModel} if family == "albert" else {})
        for kind, make in kinds.items():
            if kind not in dict(FAMILIES[family].classes):
                continue
            shapes = expected_params(model := make(config))
            params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype("f4"), shapes)
            labels = ("a", "b", "c") if kind.endswith("Classification") else ()
            source = Source(
                family, config, own, lambda params=params: params, head=core.Head(labels=labels)
            )
            assert (
                export(source, root / family / kind).lower()
                == (family.replace("-", "").replace("_", "") + kind).lower()
            )
            found.append((root / family / kind, source, model))
    return found


def test_every_family_and_head_comes_back_from_its_export(exports):
    theirs = json.loads((REFERENCE / "tensors.json").read_text())
    for folder, source, _ in exports:
        back = open_source(folder)
        assert back.config == source.config
        # A tagger's tokenizer reads each word as after a space.
        assert back.tokenizer.word_ids(WORDS) == source.tokenizer.word_ids(WORDS)
        if "Token" not in folder.name:
            assert back.tokenizer.fingerprint == source.tokenizer.fingerprint
        found, given = back.read_params(), source.read_params()
        if folder.name in FAMILIES[source.name].idle_poolers and "pooler" not in given:
            found.pop("pooler", None)
        assert_trees_close(found, given, atol=0)
        # A wrong name would come back too, since one table serves both ways.
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        assert sorted(tensors) == theirs[f"{folder.parent.name}/{folder.name}"], folder


def test_transformers_loads_every_family_and_head(exports):
    if not (python := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python with transformers")
    script = pathlib.Path(__file__).with_name("peer_process.py")
    output = subprocess.check_output([python, script, *PAIR, *(e[0] for e in exports)])
    for (folder, source, model), theirs in zip(exports, json.loads(output), strict=True):
        tokenizer = open_tokenizer(folder) if "Token" in folder.name else source.tokenizer
        example = join(tokenizer, *tokenizer.piece_ids(PAIR))
        assert (theirs["problems"], theirs["ids"]) == ([], example.ids.tolist()), folder
        batch = lay_out([example], [[0]], len(example.ids), 1)
        ours = model.apply(
            {"params": source.read_params()}, batch | {"mlm_places": batch["positions"]}
        )
        ours = list(ours) if isinstance(ours, tuple) else [ours]
        if "MaskedLM" in folder.name or "PreTraining" in folder.name or "Question" in folder.name:
            ours[0] = ours[0].T
        flat = np.concatenate([np.ravel(x) for x in ours])
        logits = np.array(theirs["logits"])
        kept = logits > -1e5  # BigBird's class masks the question, which here decoding does.
        np.testing.assert_allclose(flat[kept], logits[kept], atol=1e-4, err_msg=str(folder))


@pytest.mark.parametrize(
    "change", [{"direction": "left_to_right"}, {"embedding_width": 8}, {"shared_layers": True}]
)
def test_what_transformers_cannot_hold_is_not_exported(tmp_path, tokenizer, change):
    with pytest.raises(UserError, match="one way" if "direction" in change else "Bert has only"):
        export(Source("own", preset("tiny", **change), tokenizer), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_byte_level_model_goes_from_raw_text_to_tags(tmp_path, corpus, bytes_tokenizer):
    (vocab := tmp_path / "vocab").mkdir()
    bytes_tokenizer.save(paths.absolute(vocab))
    keys = {"vocab": vocab, "data.train": corpus, "data.max_length": 32, "data.pairs": "nsp"}
    keys |= {"model.family": "roberta", "model.layers": 1, "model.width": 16, "train.steps": 2}
    results = bert_jax.run(configure("adapt", keys | {"eval.at_start": False}), tmp_path / "run")
    assert "nsp_loss" in results["dev"]  # Its pairs have no second type to show them by.

    (tags := tmp_path / "tags.conll").write_text(
        "the O\ncat B-PET\nsat O\n. O\n\na O\ndog B-PET\n\n" * 8
    )
    keys = {"init": tmp_path / "run", "data.train": tags, "data.max_length": 16, "data.context": 0}
    keys |= {"train.steps": 40, "train.batch_size": 4, "optimizer.learning_rate": 0.01}
    bert_jax.run(configure("ner", keys), tmp_path / "tagger")
    (found,) = bert_jax.load(tmp_path / "tagger").tag("the cat sat.")
    assert (found.text, found.label) == ("cat", "PET")
