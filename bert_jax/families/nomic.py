"""nomic-bert (Nussbaum et al. 2024): BERT with rotary positions, SwiGLU and no dense biases."""

import dataclasses

from bert_jax.families import bert, rotary
from bert_jax.families.family import Json, renaming
from bert_jax.model.config import EncoderConfig, LayerKind

# The releases' configs are GPT-2's. transformers' key for each of theirs:
_RENAMED = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "layer_norm_epsilon": "layer_norm_eps",
    "resid_pdrop": "hidden_dropout_prob",
    "attn_pdrop": "attention_probs_dropout_prob",
    "rotary_emb_base": "rope_theta",
    "max_trained_positions": "max_position_embeddings",
}
# transformers' class names a tensor in one way, and stores it in the releases' way.
_STORED_AS = {
    r"^bert\.": "nomic_bert.",
    r"(?<!encoder\.)\blayers\.": "encoder.layers.",
    r"embeddings\.LayerNorm": "emb_ln",
    r"self_attn\.o_proj": "attn.out_proj",
    r"self_attn\.": "attn.",
    "gate_proj": "fc12",
    "up_proj": "fc11",
    "down_proj": "fc2",
    "post_attention_layernorm": "norm1",
    "post_mlp_layernorm": "norm2",
    r".*\.inv_freq$": "",
}


def _respell_config(theirs: Json) -> Json:
    rest = {key: value for key, value in theirs.items() if key not in _RENAMED}
    renamed = {new: theirs[old] for old, new in _RENAMED.items() if theirs.get(old) is not None}
    # A release may have both spellings, and its own code reads the older one.
    theirs = rotary.respelt(rest | renamed, 1000.0)
    if factor := theirs.pop("rotary_scaling_factor", None):
        theirs["rope_parameters"] |= {"rope_type": "dynamic", "factor": factor}
    return {"max_position_embeddings": 2048} | theirs


def _read_config(theirs: Json) -> Json:
    bert.check_head_width(theirs)
    trained = theirs["max_position_embeddings"]
    kind = LayerKind(mlp="gated", **rotary.read(theirs["rope_parameters"], trained))
    return bert.read_config(theirs) | {
        "layer_kinds": (kind,),
        "max_positions": theirs.get("n_positions") or trained,
    }


def _write_config(config: EncoderConfig) -> Json:
    kind = config.kind_of(0)
    return bert.write_config(config) | {
        "rope_parameters": rotary.write(kind),
        "max_position_embeddings": kind.rope_length or config.max_positions,
        "n_positions": config.max_positions,
    }


NOMIC = dataclasses.replace(
    bert.BERT,
    name="nomic_bert",
    fields={
        "layer_kinds": (LayerKind(mlp="gated", positions="rotary", rope_theta=1000.0),),
        "max_positions": 2048,
        "activation": "silu",
        "unbiased": ("query", "key", "value", "output", "mlp_in", "mlp_gate", "mlp_out"),
        "position_table": False,
    },
    student="",
    class_name="NomicBert",
    classes=(bert.CLASSIFIER, bert.TAGGER, bert.MASKED_LM, bert.WITHOUT_POOLER),
    respell_config=_respell_config,
    respell_tensor=renaming(_STORED_AS),
    own_code=("NomicBert",),
    read_config=_read_config,
    write_config=_write_config,
    supported={
        **bert.BERT.supported,
        **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias", "causal"), (False,)),
        **dict.fromkeys(("prenorm", "parallel_block", "use_rms_norm"), (False,)),
        **dict.fromkeys(("rotary_emb_interleaved", "scale_attn_by_inverse_layer_idx"), (False,)),
        **dict.fromkeys(("moe_every_n_layers", "rotary_emb_scale_base"), (None, 0)),
        "rotary_emb_fraction": (1,),
        "scale_attn_weights": (True,),
        "activation_function": ("swiglu",),
    },
    known_keys=(
        *(*bert.BERT.known_keys, "rope_parameters", "n_positions", "head_dim", "embd_pdrop"),
        # These say how the releases' own code computes, or belong to heads of GPT-2.
        *("dense_seq_output", "fused_bias_fc", "fused_dropout_add_ln", "pad_vocab_size_multiple"),
        *("parallel_block_tied_norm", "reorder_and_upcast_attn", "use_flash_attn", "use_xentropy"),
        *("summary_activation", "summary_first_dropout", "summary_proj_to_labels"),
        *("summary_type", "summary_use_proj"),
    ),
    dropout=0.0,
    activations={"silu": "silu"},
    modules={
        "encoder/tokens": "embeddings.word_embeddings",
        "encoder/types": "embeddings.token_type_embeddings",
        "encoder/embedding_norm": "emb_ln",
        **bert.layer_modules(
            "encoder.layers.#",
            query="attn.q_proj",
            key="attn.k_proj",
            value="attn.v_proj",
            output="attn.out_proj",
            attention_norm="norm1",
            mlp_in="mlp.fc12",
            mlp_gate="mlp.fc11",
            mlp_out="mlp.fc2",
            mlp_norm="norm2",
        ),
        "pooler": "pooler.dense",
        **bert.mlm_modules(
            "cls.predictions",
            "cls.predictions.transform.dense",
            "cls.predictions.transform.layer_norm",
        ),
    },
    fused={"attn.Wqkv": ("attn.q_proj", "attn.k_proj", "attn.v_proj")},
    prefix="nomic_bert",
)
