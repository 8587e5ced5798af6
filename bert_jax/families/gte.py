"""GTE v1.5 and multilingual (Zhang et al. 2024): BERT with rotary positions and GeGLU."""

import dataclasses

from bert_jax.families import bert, rotary
from bert_jax.families.family import Json, renaming
from bert_jax.model.config import EncoderConfig, LayerKind

# transformers' class names a tensor in one way, and stores it in the releases' way.
_STORED_AS = {
    r"^new\.": "gte.",
    r"\blayers\.": "encoder.layer.",
    r"self_attn\.": "attention.",
    "post_attention_layernorm": "attn_ln",
    "post_mlp_layernorm": "mlp_ln",
    r"lm_head\.layer_norm": "lm_head.norm",
}


def _respell_config(theirs: Json) -> Json:
    """The releases' "ntk" scaling is a larger theta, and positions that are a little closer."""
    theirs = {"type_vocab_size": 1, "max_position_embeddings": 8192, **theirs}
    theirs = rotary.respelt(theirs, 160_000.0)
    rope = theirs["rope_parameters"]
    if rope.get("rope_type", rope.get("type")) == "ntk" and rope.get("mixed_b") is None:
        head_width = theirs["hidden_size"] // theirs["num_attention_heads"]
        theirs["rope_parameters"] = {
            "rope_type": "linear",
            "rope_theta": rope["rope_theta"] * rope["factor"],
            "factor": rope["factor"] ** (2 / head_width),
        }
    # transformers' class has only this kind, and no key for it.
    if (kind := theirs.pop("position_embedding_type", "rope")) != "rope":
        raise ValueError(f"position_embedding_type is {kind!r}, and bert_jax has only rope")
    return theirs


def _read_config(theirs: Json) -> Json:
    bert.check_head_width(theirs)
    rope = rotary.read(theirs["rope_parameters"], theirs["max_position_embeddings"])
    return bert.read_config(theirs) | {"layer_kinds": (LayerKind(mlp="gated", **rope),)}


def _write_config(config: EncoderConfig) -> Json:
    return bert.write_config(config) | {"rope_parameters": rotary.write(config.kind_of(0))}


GTE = dataclasses.replace(
    bert.BERT,
    name="gte",
    fields={
        "layer_kinds": (LayerKind(mlp="gated", positions="rotary", rope_theta=160_000.0),),
        "max_positions": 8192,
        "unbiased": ("mlp_in", "mlp_gate"),
        "type_count": 1,
        "position_table": False,
    },
    student="",
    class_name="Gte",
    classes=(bert.CLASSIFIER, bert.TAGGER, bert.MASKED_LM, bert.WITHOUT_POOLER),
    other_types=("new",),
    respell_config=_respell_config,
    respell_tensor=renaming(_STORED_AS),
    own_code=("New", "Gte"),
    read_config=_read_config,
    write_config=_write_config,
    supported={
        **bert.BERT.supported,
        "layer_norm_type": ("layer_norm",),
        "logn_attention_scale": (False,),
    },
    known_keys=(
        *(*bert.BERT.known_keys, "rope_parameters", "head_dim", "matryoshka_dimensions"),
        # These say how the releases' own code computes.
        *("pack_qkv", "unpad_inputs", "use_memory_efficient_attention", "logn_attention_clip1"),
    ),
    activations={"gelu": "erf"},
    modules={
        "encoder/tokens": "embeddings.word_embeddings",
        "encoder/types": "embeddings.token_type_embeddings",
        "encoder/embedding_norm": "embeddings.LayerNorm",
        **bert.layer_modules(
            "encoder.layer.#",
            query="attention.q_proj",
            key="attention.k_proj",
            value="attention.v_proj",
            output="attention.o_proj",
            attention_norm="attn_ln",
            mlp_in="mlp.gate_proj",
            mlp_gate="mlp.up_proj",
            mlp_out="mlp.down_proj",
            mlp_norm="mlp_ln",
        ),
        "pooler": "pooler.dense",
        **bert.mlm_modules("lm_head.decoder", "lm_head.dense", "lm_head.norm", "lm_head.decoder"),
    },
    fused={
        "attention.qkv_proj": ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "mlp.up_gate_proj": ("mlp.up_proj", "mlp.gate_proj"),
    },
    prefix="gte",
)
