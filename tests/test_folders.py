"""Every setting and tensor of a model's folder is followed, harmless, or refused by name."""

import json
import os
import pathlib
import re
import shutil
import subprocess
import unicodedata
import warnings

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from scipy.special import expit, softmax
from support import REFERENCE
from tokenizers import pre_tokenizers, processors

import bert_jax
from bert_jax import UserError
from bert_jax.storage.locations import open_tokenizer
from bert_jax.text.subwords import Subwords

# The settings of peer_folders.py that may be refused.
REFUSED = "hidden_act|activation|is_decoder|add_prefix_space|do_lower_case"


def edited(tmp_path, name="pretraining", tensors=None, **files):
    """A copy of a reference model, with more keys in the JSON files of those names."""
    folder = shutil.copytree(REFERENCE / name, tmp_path / "model")
    for stem, content in files.items():
        (file := folder / f"{stem}.json").parent.mkdir(exist_ok=True)
        file.write_text(
            json.dumps(json.loads(file.read_text()) | content if file.exists() else content)
        )
    if tensors:
        found = safetensors.numpy.load_file(folder / "model.safetensors")
        safetensors.numpy.save_file(found | tensors(found), folder / "model.safetensors")
    return folder


def exported(folder):
    bert_jax.export(folder, folder.parent / "export")
    return folder.parent / "export"


def test_added_and_marker_tokens_are_one_token_each_also_after_an_export(tmp_path):
    table = "distilbert.embeddings.word_embeddings.weight"
    folder = edited(
        tmp_path,
        "distilled_classifier",
        lambda found: {table: np.resize(found[table], (60, found[table].shape[1]))},
        config={"vocab_size": 60},
        added_tokens={"wifi-7": 58, "[E1]": 59},
        special_tokens_map={"additional_special_tokens": ["[E1]"]},
    )
    for model in folder, exported(folder):
        found = bert_jax.load(model).tokenize("[E1] WiFi-7 [SEP]")
        assert (found.ids[1:3], found.offsets[1:3]) == ([59, 58], [(0, 4), (5, 11)])
        assert found.tokens.count("[SEP]") == 1


def test_an_offset_is_not_trimmed_into_its_word():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps = [pre_tokenizers.Whitespace(), pre_tokenizers.ByteLevel(), pre_tokenizers.Punctuation()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    backend.train_from_iterator(["in Oslo"], tokenizers.trainers.BpeTrainer(special_tokens=special))
    backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    assert Subwords(backend.to_str()).tokenize("in Oslo").offsets[1:-1] == [(0, 2), (3, 7)]


@pytest.mark.parametrize(
    ("kind", "function"), [("multi_label_classification", expit), ("regression", np.array)]
)
def test_problem_type_decides_the_scores_and_survives_an_export(tmp_path, kind, function):
    folder = edited(tmp_path, "distilled_classifier", config={"problem_type": "regression"})
    logits = list(bert_jax.load(folder).classify(["a"])[0].scores.values())
    (plain,) = bert_jax.load(REFERENCE / "distilled_classifier").classify(["a"])
    assert list(plain.scores.values()) == pytest.approx(softmax(logits), abs=1e-6)
    folder = edited(tmp_path / "b", "distilled_classifier", config={"problem_type": kind, "own": 1})
    (found,) = bert_jax.load(exported(folder)).classify(["a"])
    assert list(found.scores.values()) == pytest.approx(function(logits), abs=1e-6)
    assert json.loads((folder.parent / "export/config.json").read_text())["own"] == 1


def test_a_stored_decoder_that_differs_is_used(tmp_path):
    def reversed_rows(found):
        table, bias = found["bert.embeddings.word_embeddings.weight"], found["cls.predictions.bias"]
        return {
            "cls.predictions.decoder.weight": table[57 - np.arange(64)],
            "cls.predictions.decoder.bias": bias[57 - np.arange(64)],
        }

    tied = bert_jax.load(REFERENCE / "pretraining")
    ((best,),), vocab = tied.fill_mask("a [MASK]", 1), tied.tokenizer.vocab
    ((found,),) = bert_jax.load(exported(edited(tmp_path, tensors=reversed_rows))).fill_mask(
        "a [MASK]", 1
    )
    assert (found.token, found.score) == (
        vocab[~vocab.index(best.token)],
        pytest.approx(best.score, abs=1e-6),
    )


def test_a_prompt_and_a_dense_layer_are_followed_and_exported(tmp_path):
    places = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_N"}
    folder = edited(
        tmp_path,
        modules=[
            {"type": f"sentence_transformers.models.{k}", "path": v} for k, v in places.items()
        ],
        config_sentence_transformers={"prompts": {"q": "b: "}, "default_prompt_name": "q"},
        **{"1_Pooling/config": {"pooling_mode_cls_token": True}, "2_Dense/config": {"bias": False}},
    )
    (states,) = bert_jax.load(REFERENCE / "pretraining").encode(["b: a"])
    weight = np.random.default_rng(0).normal(0, 0.2, (3, states.shape[1])).astype("f")
    safetensors.numpy.save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
    right = np.tanh(weight @ states[0])
    bert = bert_jax.load(exported(folder))
    for found in bert.embed(["a"]), bert.embed(["b: a"], prompt=""):
        np.testing.assert_allclose(found[0], right / np.linalg.norm(right), atol=1e-5)
    (folder / "2_Dense/config.json").write_text('{"use_residual": true}')
    with pytest.raises(UserError, match="use_residual is True"):
        bert_jax.load(folder).embed(["a"])


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (
            {"tokenizer_config": {"tokenizer_class": "BertJapaneseTokenizer"}},
            "BertJapaneseTokenizer",
        ),
        ({"config": {"tokenizer_class": "PhobertTokenizer"}}, "PhobertTokenizer"),
        ({"config": {"auto_map": {"AutoModel": "own.Model"}}}, "auto_map"),
        ({"config": {"pruned_heads": {"0": [1]}}}, "pruned_heads"),
        ({"config": {"tie_word_embeddings": False}}, "tie_word_embeddings"),
        ({"adapter_config": {}}, "adapter_config.json"),
        ({"added_tokens": {"new": 70}}, "'new' is listed with the id 70"),
        ({"tensors": lambda _: {"bert.embeddings.pinyin.weight": np.ones(2, "f")}}, "pinyin"),
        ({"tensors": lambda _: {"bert.pooler.dense.bias": np.ones(2, "i1")}}, "quantized"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, change, named):
    with pytest.raises(UserError, match=named):
        bert_jax.load(edited(tmp_path, **change))


def test_an_unknown_head_or_setting_is_named_and_the_encoder_still_loads(tmp_path, messages):
    folder = edited(
        tmp_path, "tagger", lambda _: {"crf.transitions": np.ones(2, "f")}, config={"use_crf": True}
    )
    bert = bert_jax.load(folder)
    assert "use_crf" in messages.text and bert.encode(["a"])[0].shape[0] == 3
    for call in lambda: bert.tag("a"), lambda: exported(folder):
        with pytest.raises(UserError, match="crf.transitions"):
            call()


@pytest.mark.parametrize(
    "name",
    ["sentence-transformers/all-MiniLM-L6-v2", "albert/albert-base-v2", "FacebookAI/roberta-base"],
)
def test_released_tokenizers_give_no_warning(hub, messages, name):
    open_tokenizer(name)
    assert not messages.text


def letters(text):
    plain = unicodedata.normalize("NFKD", text.casefold())
    return "".join(c for c in plain if not (unicodedata.combining(c) or c.isspace()))


def compare(bert, known, texts, pair):
    for text, ids, offsets in zip(texts, known["ids"], known["offsets"], strict=True):
        found = bert.tokenize(text)
        assert found.ids == ids
        for i, ours, theirs in list(zip(ids, found.offsets, offsets, strict=True))[1:-1]:
            own, token = text[slice(*ours)], bert.tokenizer.spelling(i).removeprefix("##")
            if i != bert.tokenizer.unk_id and token.isascii() and token.strip():
                assert letters(own) == letters(token) and own == own.strip()
            # transformers may keep a space, or trim a letter with the space that it had added.
            assert text[slice(*theirs)].strip() in (own.strip(), own[1:])
    if "embed" in known:
        return np.testing.assert_allclose(bert.embed(texts), known["embed"], atol=1e-4)
    np.testing.assert_allclose(bert.encode([tuple(pair)])[0], known["encode"], atol=1e-4)
    if "classify" in known:
        assert [p.scores for p in bert.classify(texts)] == [
            pytest.approx(x, abs=1e-4) for x in known["classify"]
        ]
    if "fill_mask" in known:
        scores = [each.score for each in bert.fill_mask(f"{texts[0]} [MASK]", 3)[0]]
        assert scores == pytest.approx(known["fill_mask"], abs=1e-4)
    return None


@pytest.mark.slow
def test_random_folders_match_their_libraries_or_are_refused_by_name(tmp_path):
    """BERT_JAX_TEST_FOLDERS=FIRST,COUNT tries other seeds."""
    if not (peer := os.environ.get("BERT_JAX_TEST_PEER")):
        pytest.skip("BERT_JAX_TEST_PEER does not name a Python that has transformers")
    seeds = os.environ.get("BERT_JAX_TEST_FOLDERS", "0,32").split(",")

    def theirs(folder):
        script = pathlib.Path(__file__).with_name("peer_folders.py")
        return json.loads(subprocess.check_output([peer, script, folder, *seeds]))

    known, followed, wrong = theirs(tmp_path / "given"), [], {}
    for seed, seen in known["folders"].items():
        (tmp_path / "exports" / seed).mkdir(parents=True)
        try:
            with warnings.catch_warnings(action="ignore"):
                compare(
                    bert_jax.load(tmp_path / "given" / seed), seen, known["texts"], known["pair"]
                )
            bert_jax.export(tmp_path / "given" / seed, tmp_path / "exports" / seed)
            followed.append(seed)
        except UserError as error:
            if not re.search(REFUSED, str(error).replace(str(tmp_path), "")):
                wrong[seed] = str(error)
        except AssertionError as error:
            wrong[seed] = f"line {error.__traceback__.tb_next.tb_lineno}: {error}"[:300]
    print(f"{len(followed)} of {len(known['folders'])} folders were followed.")
    assert wrong == {}
    assert len(followed) > 0.6 * len(known["folders"])
    again = theirs(tmp_path / "exports")["folders"]
    for seed in followed:
        for key in known["folders"][seed].keys() - {"offsets"}:
            for a, b in zip(again[seed][key], known["folders"][seed][key], strict=True):
                assert (
                    a == pytest.approx(b, abs=1e-5)
                    if key != "encode"
                    else np.allclose(a, b, atol=1e-5)
                ), (seed, key)
