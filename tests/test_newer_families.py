"""DeBERTa, EuroBERT, UltraBERT, nomic and GTE: as their releases spell them, and in every job."""

import dataclasses
import json
import os
import pathlib

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from support import WORDS, assert_trees_close, configure, random_params, write_table

import bert_jax
from bert_jax import UserError, core
from bert_jax.data.packing import Example, join, lay_out
from bert_jax.families import preset
from bert_jax.heads.masked_lm import MaskedLM
from bert_jax.heads.tagger import word_windows
from bert_jax.model import positions
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Encoder
from bert_jax.storage.export import export
from bert_jax.storage.huggingface_config import encoder_config, respelt, unknown_keys
from bert_jax.storage.lookup import open_source
from bert_jax.storage.source import Source
from bert_jax.text.subwords import Subwords

NEWER = "deberta-v2", "eurobert", "ultrabert", "nomic_bert", "gte"
STORED = pathlib.Path(__file__).parent / "stored/805c30d/data"
SHAPE = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
SHAPE |= {"intermediate_size": 24, "vocab_size": 64}
NOMIC = {"model_type": "nomic_bert", "n_embd": 16, "n_layer": 3, "n_head": 2, "n_inner": 24}
NOMIC |= {"vocab_size": 64, "rotary_emb_base": 1000, "n_positions": 8192, "prenorm": False}
NOMIC |= {"activation_function": "swiglu", "max_trained_positions": 2048, "use_flash_attn": True}
NOMIC |= {"auto_map": {"AutoModel": "org/other--modeling_hf_nomic_bert.NomicBertModel"}}
GTE = SHAPE | {"model_type": "new", "position_embedding_type": "rope", "pack_qkv": True}
GTE |= {"rope_theta": 20_000, "rope_scaling": {"type": "ntk", "factor": 8.0}}
GTE |= {"auto_map": {"AutoConfig": "configuration.NewConfig", "AutoModel": "modeling.NewModel"}}
ULTRA = SHAPE | {"model_type": "ultrabert", "attention_windows": [None, 5, 5]}
ULTRA |= {"rope_theta": [9e4, 1e4, 1e4]}
EURO = SHAPE | {"model_type": "eurobert", "rope_theta": 250_000, "clf_pooling": "bos"}


def small(family, **more):
    shape = {"layers": 7, "width": 16, "heads": 2, "vocab_size": 64, "max_positions": 256}
    return preset("tiny", family=family, **shape | more)


def framed(single, pair):
    """A decoder's kind of tokenizer, with no [CLS], [SEP], [UNK] or [PAD]."""
    backend, special = tokenizers.ByteLevelBPETokenizer(), ["<|a|>", "<|z|>", "<|mask|>"]
    backend.train_from_iterator(
        [" ".join(WORDS)] * 3, 300, special_tokens=special, show_progress=False
    )
    ends = [("<|a|>", 0), ("<|z|>", 1)]
    backend.post_processor = tokenizers.processors.TemplateProcessing(single, pair, ends)
    return backend, Subwords(backend.to_str(), {"model_input_names": ["input_ids"]})


FRAMES = {
    "eurobert": ("$A <|z|>", "$A <|z|> $B <|z|>"),
    "ultrabert": ("<|a|> $A", "<|a|> $A <|a|> $B"),
}


@pytest.mark.parametrize(
    ("theirs", "kinds", "fields"),
    [
        (NOMIC, [{"rope_theta": 1000, "rope_growth": 0}], {"max_positions": 8192, "layers": 3}),
        (NOMIC | {"rotary_scaling_factor": 2}, [{"rope_growth": 2, "rope_length": 2048}], {}),
        (GTE, [{"rope_theta": 160_000}], {"family": "gte", "type_count": 1}),
        (ULTRA, [{"window": 0, "rope_theta": 9e4}, *[{"window": 5, "rope_theta": 1e4}] * 2], {}),
        (EURO, [{"rope_theta": 250_000}], {"summary": "cls"}),
    ],
)
def test_a_releases_own_spelling_is_followed(theirs, kinds, fields):
    config = encoder_config(theirs, "config.json")
    assert fields.items() <= vars(config).items()
    for wanted, kind in zip(kinds, config.layer_kinds, strict=True):
        assert wanted.items() <= vars(kind).items()
    native = respelt(theirs, "config.json")
    assert "auto_map" not in native and not unknown_keys(native, config)
    assert encoder_config(native, "config.json") == config


def test_gtes_scaling_turns_its_slowest_pair_so_many_times_less():
    """In Su's form of NTK scaling, pair i of n is slowed by the factor to the power (i + 1) / n."""
    config, ones = encoder_config(GTE, "config.json"), np.ones((1, 1), int)
    (found,) = positions.rotary_angles(config, config.kind_of(0), ones, ones)[0]
    plain = 20_000 ** -(np.arange(4) / 4)
    np.testing.assert_allclose(plain / found, 8 ** (np.arange(1, 5) / 4), 1e-6)


@pytest.mark.parametrize(
    ("theirs", "named"),
    [
        (NOMIC | {"auto_map": {"AutoModel": "own.VisionModel"}}, "auto_map"),
        (NOMIC | {"prenorm": True}, "prenorm"),
        (NOMIC | {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        (NOMIC | {"rotary_emb_fraction": 0.5}, "rotary_emb_fraction"),
        (GTE | {"position_embedding_type": "absolute"}, "position_embedding_type"),
        (GTE | {"rope_scaling": {"type": "ntk", "factor": 2, "mixed_b": 0.75}}, "mixed_b"),
        (EURO | {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "yarn"),
        (EURO | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (EURO | {"head_dim": 4}, "head_dim"),
        (ULTRA | {"attention_windows": [None, 5, 6]}, "attention_windows"),
    ],
)
def test_a_setting_that_would_be_lost_is_refused_by_name(theirs, named):
    with pytest.raises(UserError, match=named):
        encoder_config(theirs, "config.json")


def test_a_released_deberta_has_weights_that_nothing_reads_and_fills_no_mask(tmp_path, tokenizer):
    params = {"encoder": random_params(Encoder(config := small("deberta-v2", layers=1)))}
    export(Source("own", config, tokenizer, params.copy), folder := tmp_path / "model")
    tensors = safetensors.numpy.load_file(file := folder / "model.safetensors")
    tensors = {f"deberta.{name}": tensor for name, tensor in tensors.items()}
    more = ["lm_predictions.lm_head.dense.weight", "mask_predictions.classifier.weight"]
    more += [
        f"deberta.embeddings.{x}" for x in ("position_embeddings.weight", "word_embeddings._weight")
    ]
    safetensors.numpy.save_file(tensors | {name: np.ones((16, 16), "f") for name in more}, file)
    theirs = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(theirs | {"architectures": None}))
    assert_trees_close(open_source(folder).read_params(), params, atol=0)
    bert = bert_jax.load(folder)
    assert bert.embed(["a cat"]).shape == (1, 16) and bert.attention("a cat") is not None
    with pytest.raises(UserError, match="replaced tokens"):
        bert.fill_mask("a [MASK]")


@pytest.mark.parametrize("frame", [*FRAMES.values(), ("<|a|> $A <|z|>", "$A $B")])
def test_a_tokenizer_may_have_a_special_token_at_one_end_only(frame):
    backend, tokenizer = framed(*frame)
    for texts in ["a cat"], ["a cat", "the dog"]:
        ids = backend.encode(*texts).ids
        assert tokenizer.tokenize(*texts).ids == ids
        assert join(tokenizer, *tokenizer.piece_ids(texts)).ids.tolist() == ids
    with pytest.raises(UserError, match="post_processor"):
        framed("$A", "$A $B")


@pytest.mark.slow
@pytest.mark.parametrize("family", NEWER)
def test_scan_remat_and_a_kernel_change_no_state_or_gradient(family):
    config = small(family, attention_dropout=0)
    if family == "deberta-v2":
        settings = dict(config.block_settings) | {"convolution": 3, "activation": "gelu"}
        config = dataclasses.replace(config, family_blocks="deberta-v2", block_settings=settings)
    else:
        config = dataclasses.replace(config, key_heads=int(family == "eurobert"))
    rng = np.random.default_rng(0)
    examples = [Example(rng.integers(0, 64, n), n) for n in (200, 9, 40)]
    batch = lay_out(examples, [[0, 1, 2], []], 256, 3)
    params = jax.tree.map(lambda x: x / 2, random_params(Encoder(config)))

    def run(**compute):
        def total(params):
            encoder = Encoder(dataclasses.replace(config, **compute))
            states = encoder.apply({"params": params}, batch, row_seeds(0, 0, 2))
            return jax.numpy.sin(states * (batch["segment_ids"] > 0)[..., None]).mean()

        traced = jax.jit(jax.value_and_grad(total)).trace(params)
        is_fused = "kernel" in compute and family != "deberta-v2"
        assert ("pallas_call" in str(traced.jaxpr)) == is_fused
        return traced.lower().compile()(params)

    assert_trees_close(run(scan=True, remat=True, kernel="interpreted"), run(), 1e-6, rtol=1e-3)


def test_a_users_blocks_leave_the_familys_in_place():
    config, batch = small("deberta-v2", layers=1), lay_out([Example(np.arange(9), 9)], [[0]], 9, 1)

    class Same(nn.Dense):
        pass

    own = dataclasses.replace(config, blocks=core.Blocks("same", dense=Same))
    params = {"params": random_params(Encoder(config))}
    assert_trees_close(*(Encoder(c).apply(params, batch) for c in (own, config)), atol=0)


@pytest.fixture
def released(family, tokenizer, tmp_path):
    """A folder of transformers with random weights."""
    own = framed(*FRAMES[family])[1] if family in FRAMES else tokenizer
    config = small(family, layers=3 if family == "ultrabert" else 1, vocab_size=len(own))
    export(Source("own", config, own, random_params(MaskedLM(config)).copy), tmp_path / "init")
    return tmp_path / "init"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*truncated")
@pytest.mark.parametrize(
    ("family", "specs"),
    [
        ("deberta-v2", ("adapt", "squad", "reranker")),
        ("eurobert", ("adapt", "ner")),
        ("ultrabert", ("classify", "squad")),
        ("nomic_bert", ("embedding",)),
        ("gte", ("ner",)),
    ],
)
def test_it_trains_and_predicts_the_same_from_its_export(family, specs, released, corpus, tmp_path):
    """BERT_JAX_TEST_FULL_DEPTH gives each family every task."""
    rows = [[f"{a} {b}", f"the {b}", f"a {a} ran"] for a, b in zip(WORDS, WORDS[::-1], strict=True)]
    pairs = write_table(tmp_path / "pairs.csv", [["query", "positive", "negative"], *rows])
    table = write_table(tmp_path / "t.csv", [["text", "label"], *([x, x < "m"] for x, *_ in rows)])
    jobs = {
        "adapt": (corpus, lambda bert: bert.fill_mask("a [MASK] sat")),
        "classify": (table, lambda bert: bert.classify(["a cat", "the dog sat"])),
        "ner": (STORED / "tags.conll", lambda bert: bert.tag("the cat sat")),
        "squad": (STORED / "xquad/xquad.en.json", lambda bert: bert.answer("who?", "the cat sat")),
        "embedding": (pairs, lambda bert: bert.search(["a cat"], WORDS, top_k=2)),
        "reranker": (pairs, lambda bert: bert.rank("a cat", WORDS[:3])),
    }
    for spec in jobs if os.environ.get("BERT_JAX_TEST_FULL_DEPTH") else specs:
        file, ask = jobs[spec]
        keys = {"init": released, "data.train": file, "train.steps": 2, "train.batch_size": 4}
        keys |= {"data.dev": file, "data.max_length": 128} if spec == "squad" else {}
        dev = bert_jax.run(configure(spec, keys), tmp_path / spec)["dev"]
        assert np.isfinite(list(dev.values())).all()
        if spec == "squad" and family in ("eurobert", "nomic_bert", "gte"):
            with pytest.raises(UserError, match="no place for the head"):
                bert_jax.export(tmp_path / spec, tmp_path / "none")
            continue
        bert_jax.export(tmp_path / spec, out := tmp_path / f"{spec}_export")
        ours, back = (ask(bert_jax.load(each)) for each in (tmp_path / spec, out))
        assert repr(ours) == repr(back), spec


@pytest.mark.parametrize("family", FRAMES)
def test_words_and_masks_are_found_at_their_places_without_cls_or_sep(family, released):
    bert = bert_jax.load(released)
    ids = bert.tokenize("the cat").ids
    ids.insert(place := len(ids) - (family == "eurobert"), bert.tokenizer.mask_id)
    batch = lay_out([Example(np.array(ids), len(ids))], [[0]], len(ids), 1)
    params = {"params": open_source(released).read_params()}
    logits = MaskedLM(bert.config).apply(params, batch | {"mlm_places": np.array([[place]])})
    ((best,),) = bert.fill_mask("the cat [MASK]", 1)
    assert best.score == pytest.approx(float(jax.nn.softmax(logits[:, 0]).max()), abs=1e-5)
    words = bert.tokenizer.word_ids(["the", "cat"])
    ((example, starts),) = word_windows(bert.tokenizer, [words], 16, 0)
    assert example.ids[starts].tolist() == [pieces[0] for pieces in words]
