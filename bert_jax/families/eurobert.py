"""EuroBERT (Boizard et al. 2025): Llama's layers without the causal mask.

They are pre-norm, with RMSNorm, SwiGLU and rotary positions, and heads may share keys and values.
"""

import flax.linen as nn
import jax

from bert_jax.families import bert, rotary
from bert_jax.families.family import Family, Json, renaming
from bert_jax.model.config import Blocks, EncoderConfig, LayerKind, register_blocks
from bert_jax.model.graph import Graph, Value

_ATTENTION, _MLP = ("query", "key", "value", "output"), ("mlp_in", "mlp_gate", "mlp_out")
_SUMMARIES = {"late": "late", "mean": "mean", "bos": "cls"}


class _NoTransform(nn.Module):
    """Its MLM head is the output table alone."""

    config: EncoderConfig

    def __call__(self, x: jax.Array) -> jax.Array:
        return x

    @staticmethod
    def graph(g: Graph, params: None, x: Value) -> Value:
        return x


def read_shape(theirs: Json) -> Json:
    ours = {ours: theirs[key] for key, ours in bert.SHAPE_KEYS.items()}
    bert.check_head_width(theirs)
    key_heads = theirs.get("num_key_value_heads") or ours["heads"]
    return ours | {
        "key_heads": 0 if key_heads == ours["heads"] else key_heads,
        "unbiased": _MLP if theirs.get("attention_bias") else _ATTENTION + _MLP,
    }


def write_shape(config: EncoderConfig) -> Json:
    return {key: getattr(config, ours) for key, ours in bert.SHAPE_KEYS.items()} | {
        "num_key_value_heads": config.key_heads or config.heads,
        "attention_bias": "query" not in config.unbiased,
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": config.norm_epsilon,
        # Its defaults are ids of the released vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id")),
    }


def _respell_config(theirs: Json) -> Json:
    """The releases' own code has another name for the pooling."""
    pooling = theirs.get("clf_pooling", theirs.get("classifier_pooling", "late"))
    rest = {key: value for key, value in theirs.items() if key != "clf_pooling"}
    return rotary.respelt(rest, 10_000.0) | {"classifier_pooling": pooling}


def _read_config(theirs: Json) -> Json:
    length = theirs.get("max_position_embeddings", 8192)
    kind = LayerKind("pre", "gated", **rotary.read(theirs["rope_parameters"], length))
    return read_shape(theirs) | {
        "layer_kinds": (kind,),
        "max_positions": length,
        "norm_epsilon": theirs.get("rms_norm_eps", 1e-5),
        "summary": _SUMMARIES[theirs["classifier_pooling"]],
    }


def _write_config(config: EncoderConfig) -> Json:
    return write_shape(config) | {
        "rope_parameters": rotary.write(config.kind_of(0)),
        "classifier_pooling": {ours: key for key, ours in _SUMMARIES.items()}[config.summary],
    }


EUROBERT = Family(
    "eurobert",
    fields={
        "layer_kinds": (LayerKind("pre", "gated", "rotary", rope_theta=250_000.0),),
        "max_positions": 8192,
        "activation": "silu",
        "rms_norm": True,
        "norm_epsilon": 1e-5,
        "unbiased": _ATTENTION + _MLP,
        "type_count": 0,
        "position_table": False,
        "embedding_norm": False,
        "final_norm": True,
        "own_decoder": True,
        "pooler": "gelu",
        "summary": "late",
        "family_blocks": register_blocks(Blocks("eurobert", mlm=_NoTransform)).name,
    },
    class_name="EuroBert",
    classes=(bert.CLASSIFIER, bert.TAGGER, bert.MASKED_LM, bert.WITHOUT_POOLER),
    respell_config=_respell_config,
    # The releases' own code calls a classifier's last layer so.
    respell_tensor=renaming({"^out_proj": "classifier"}),
    own_code=("EuroBert",),
    read_config=_read_config,
    write_config=_write_config,
    supported={"mlp_bias": (False,), "is_decoder": (False,)},
    known_keys=(
        *(*bert.SHAPE_KEYS, "num_key_value_heads", "head_dim", "attention_bias", "rms_norm_eps"),
        *("max_position_embeddings", "rope_parameters", "classifier_pooling", "initializer_range"),
        *("pretraining_tp", "bos_token", "eos_token", "pad_token", "mask_token", "mask_token_id"),
    ),
    # The releases have the first of these, and transformers' class does not read it.
    dropout_keys=("hidden_dropout", "attention_dropout"),
    dropout=0.0,
    activations={"silu": "silu"},
    modules={
        "encoder/tokens": "embed_tokens",
        "encoder/final_norm": "norm",
        **bert.layer_modules(
            "layers.#",
            query="self_attn.q_proj",
            key="self_attn.k_proj",
            value="self_attn.v_proj",
            output="self_attn.o_proj",
            attention_norm="input_layernorm",
            mlp_in="mlp.gate_proj",
            mlp_gate="mlp.up_proj",
            mlp_out="mlp.down_proj",
            mlp_norm="post_attention_layernorm",
        ),
        "pooler": "dense",
        "mlm/decoder": "lm_head",
    },
    pooler_in_encoder=False,
    prefix="model",
)
