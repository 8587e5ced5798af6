"""ModernBERT (Warner et al. 2024), and with it Ettin and mmBERT.

Its layers are pre-norm, with GeGLU, rotary positions and no biases. Most see only a window.
"""

from bert_jax.families import bert
from bert_jax.families.family import Exported, Family, Json
from bert_jax.model.config import EncoderConfig, LayerKind

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
# The older spelling of each kind of layer's theta, and its default.
_THETAS = {_GLOBAL: ("global_rope_theta", 160_000.0), _LOCAL: ("local_rope_theta", 10_000.0)}


def _kind(theirs: Json, layer_type: str) -> LayerKind:
    rope = (theirs.get("rope_parameters") or {}).get(layer_type) or {}
    if rope.get("rope_type", "default") != "default" or rope.keys() - {"rope_type", "rope_theta"}:
        raise ValueError(f"rope_parameters has {rope}, and bert_jax has only a rope_theta")
    key, usual = _THETAS[layer_type]
    theta = rope.get("rope_theta") or theirs.get(key) or usual
    window = theirs.get("local_attention", 128) // 2 if layer_type == _LOCAL else 0
    return LayerKind("pre", "gated", "rotary", window, float(theta))


def _read_config(theirs: Json) -> Json:
    ours = {ours: theirs[key] for key, ours in bert.SHAPE_KEYS.items()}
    every, layers = theirs.get("global_attn_every_n_layers", 3), ours["layers"]
    types = [_GLOBAL, *[_LOCAL] * (every - 1)]
    if theirs.get("layer_types") not in (None, (types * layers)[:layers]):
        types = theirs["layer_types"]
    return ours | {
        "layer_kinds": tuple(_kind(theirs, each) for each in types),
        "max_positions": theirs.get("max_position_embeddings", 8192),
        "norm_epsilon": theirs.get("norm_eps", 1e-5),
        "summary": theirs.get("classifier_pooling", "cls"),
    }


def _period(config: EncoderConfig) -> int:
    """The n for which just every nth layer is global, or 0 if there is none."""
    is_global = [not config.kind_of(i).window for i in range(config.layers)]
    tried = len(config.layer_kinds), *range(1, config.layers + 1)
    return next((n for n in tried if all(x == (i % n == 0) for i, x in enumerate(is_global))), 0)


def _caveat(exported: Exported) -> str:
    is_even = _period(exported.config)
    return "" if is_even else "Its global layers are uneven, which needs transformers 5."


def _write_config(config: EncoderConfig) -> Json:
    """In both spellings, so that transformers 4 reads it too."""
    kinds = {_LOCAL if kind.window else _GLOBAL: kind for kind in config.layer_kinds}
    thetas = {
        name: kinds[name].rope_theta if name in kinds else _THETAS[name][1] for name in _THETAS
    }
    types = [_LOCAL if config.kind_of(i).window else _GLOBAL for i in range(config.layers)]
    return {key: getattr(config, ours) for key, ours in bert.SHAPE_KEYS.items()} | {
        "max_position_embeddings": config.max_positions,
        "norm_eps": config.norm_epsilon,
        "classifier_pooling": config.summary,
        "layer_types": types,
        "global_attn_every_n_layers": _period(config) or config.layers,
        "local_attention": 2 * kinds[_LOCAL].window if _LOCAL in kinds else 128,
        "rope_parameters": {
            k: {"rope_type": "default", "rope_theta": v} for k, v in thetas.items()
        },
        **{_THETAS[name][0]: theta for name, theta in thetas.items()},
        # Its defaults are ids of the released vocabulary.
        **dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id")),
    }


MODERNBERT = Family(
    "modernbert",
    fields={
        "layer_kinds": tuple(_kind({}, each) for each in (_GLOBAL, _LOCAL, _LOCAL)),
        "max_positions": 8192,
        "norm_epsilon": 1e-5,
        "type_count": 0,
        "position_table": False,
        "biases": False,
        "first_norm": False,
        "final_norm": True,
        "pooler": "transform",
        "summary": "mean",
    },
    class_name="ModernBert",
    classes=(
        *((end, (parts[0], "pooler")) for end, parts in bert.TASK_CLASSES),
        bert.MASKED_LM,
        bert.WITHOUT_POOLER,
    ),
    read_config=_read_config,
    write_config=_write_config,
    caveat=_caveat,
    supported={
        **dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), (False,)),
        **dict.fromkeys(("is_decoder", "is_causal", "causal_mask"), (False,)),
        "decoder_bias": (True,),
        "classifier_activation": ("gelu",),
        "rope_scaling": (None,),
    },
    known_keys=(
        *(*bert.SHAPE_KEYS, "max_position_embeddings", "norm_eps", "classifier_pooling"),
        *("layer_types", "global_attn_every_n_layers", "local_attention", "rope_parameters"),
        *(key for key, _ in _THETAS.values()),
        *("embedding_dropout", "classifier_dropout"),
        *("initializer_range", "initializer_cutoff_factor", "deterministic_flash_attn"),
        *("sparse_prediction", "sparse_pred_ignore_index", "reference_compile"),
        # The releases have these, and its class does not read them.
        *("layer_norm_eps", "position_embedding_type", "repad_logits_with_grad", "mask_token_id"),
    ),
    dropout_keys=("mlp_dropout", "attention_dropout"),
    dropout=0.0,
    activation_key="hidden_activation",
    activations={"gelu": "erf"},
    modules={
        "encoder/tokens": "embeddings.tok_embeddings",
        "encoder/embedding_norm": "embeddings.norm",
        "encoder/final_norm": "final_norm",
        **bert.layer_modules(
            "layers.#",
            query="attn.query",
            key="attn.key",
            value="attn.value",
            output="attn.Wo",
            attention_norm="attn_norm",
            mlp_in="mlp.input",
            mlp_gate="mlp.gate",
            mlp_out="mlp.Wo",
            mlp_norm="mlp_norm",
        ),
        **bert.mlm_modules("decoder", "head.dense", "head.norm", "decoder"),
        "span": "classifier",
    },
    pooler_modules={"pooler/transform": "head.dense", "pooler/norm": "head.norm"},
    fused={
        "attn.Wqkv": ("attn.query", "attn.key", "attn.value"),
        "mlp.Wi": ("mlp.input", "mlp.gate"),
    },
    prefix="model",
)
