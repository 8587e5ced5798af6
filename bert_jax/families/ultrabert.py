"""UltraBERT (arXiv 2610.15028): EuroBERT's layers, of which two in three see only a window."""

import dataclasses

import flax.linen as nn
import jax

from bert_jax.families import bert, eurobert, rotary
from bert_jax.families.family import Json, renaming
from bert_jax.model.config import Blocks, EncoderConfig, LayerKind, register_blocks
from bert_jax.model.encoder import Params
from bert_jax.model.graph import Graph, Value
from bert_jax.model.layers import dense

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_THETAS = {_GLOBAL: 2_560_000.0, _LOCAL: 10_000.0}


class _PredictionHead(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        c = self.config
        x = jax.nn.gelu(dense(c, dict(c.block_settings)["mlm_width"], "first", bias=False)(x))
        return jax.nn.gelu(dense(c, c.table_width, "second", bias=False)(x))

    @staticmethod
    def graph(g: Graph, params: Params, x: Value) -> Value:
        return g.gelu(
            g.dense(params["second"], g.gelu(g.dense(params["first"], x), "tanh")), "tanh"
        )


def _respell_config(theirs: Json) -> Json:
    """The releases have a window and a theta for each layer."""
    theirs, layers = dict(theirs), theirs["num_hidden_layers"]

    def by_layer(key: str) -> list[int]:
        return value if isinstance(value := theirs.pop(key), list) else [value] * layers

    if "attention_windows" in theirs:
        windows = by_layer("attention_windows")
        if len(sizes := set(filter(None, windows))) > 1:
            raise ValueError("attention_windows has several sizes, and transformers has one")
        theirs["sliding_window"] = min(sizes, default=128)
        theirs["layer_types"] = [_LOCAL if window else _GLOBAL for window in windows]
    usual = ([_LOCAL, _LOCAL, _GLOBAL] * layers)[:layers]
    types = theirs["layer_types"] = theirs.get("layer_types") or usual
    thetas = by_layer("rope_theta") if theirs.get("rope_theta") else [_THETAS[x] for x in types]
    if len(set(zip(types, thetas, strict=True))) > len(set(types)):
        raise ValueError("rope_theta has several values for one kind of layer")
    own = {kind: {"rope_theta": theta} for kind, theta in zip(types, thetas, strict=True)}
    return theirs | {"rope_parameters": theirs.get("rope_parameters") or own}


def _read_config(theirs: Json) -> Json:
    length, types = theirs.get("max_position_embeddings", 32_768), theirs["layer_types"]

    def kind(layer_type: str) -> LayerKind:
        window = theirs.get("sliding_window", 128) if layer_type == _LOCAL else 0
        rope = rotary.read(theirs["rope_parameters"][layer_type], length)
        return LayerKind("pre", "gated", window=window, **rope)

    # The shortest run that repeats, so that the layers can be scanned.
    period = next(n for n in range(1, len(types) + 1) if types[n:] == types[:-n])
    return eurobert.read_shape(theirs) | {
        "layer_kinds": tuple(map(kind, types[:period])),
        "max_positions": length,
        "norm_epsilon": theirs.get("rms_norm_eps", 1e-6),
        "summary": theirs.get("classifier_pooling", "cls"),
        "block_settings": {"mlm_width": theirs.get("prediction_head_size", 768)},
    }


def _write_config(config: EncoderConfig) -> Json:
    kinds = [config.kind_of(layer) for layer in range(config.layers)]
    types = [_LOCAL if kind.window else _GLOBAL for kind in kinds]
    return eurobert.write_shape(config) | {
        "layer_types": types,
        "sliding_window": max(kind.window for kind in kinds) or 128,
        "rope_parameters": dict(zip(types, map(rotary.write, kinds), strict=True)),
        "classifier_pooling": config.summary,
        "prediction_head_size": dict(config.block_settings)["mlm_width"],
    }


_LOCAL_KIND = LayerKind("pre", "gated", "rotary", 128, _THETAS[_LOCAL])
_GLOBAL_KIND = LayerKind("pre", "gated", "rotary", 0, _THETAS[_GLOBAL])

ULTRABERT = dataclasses.replace(
    eurobert.EUROBERT,
    name="ultrabert",
    fields={
        **eurobert.EUROBERT.fields,
        "layer_kinds": (_LOCAL_KIND, _LOCAL_KIND, _GLOBAL_KIND),
        "max_positions": 32_768,
        "norm_epsilon": 1e-6,
        "pooler": "none",
        "summary": "cls",
        "family_blocks": register_blocks(Blocks("ultrabert", mlm=_PredictionHead)).name,
        "block_settings": {"mlm_width": 768},
    },
    class_name="Ultrabert",
    classes=(
        ("ForSequenceClassification", ("classifier",)),
        *(bert.TAGGER, bert.ANSWERER, bert.MASKED_LM, bert.WITHOUT_POOLER),
    ),
    respell_config=_respell_config,
    respell_tensor=renaming({r"^ultrabert\.": "model.", r"^cls\.": "head.decoder."}),
    own_code=("Ultrabert", "UltraBert", "UltraBERT"),
    read_config=_read_config,
    write_config=_write_config,
    known_keys=(
        *eurobert.EUROBERT.known_keys,
        *("layer_types", "sliding_window", "prediction_head_size", "classifier_dropout"),
    ),
    modules={
        **{ours: theirs for ours, theirs in eurobert.EUROBERT.modules.items() if ours != "pooler"},
        "mlm/own/first": "head.linear1",
        "mlm/own/second": "head.linear2",
        "mlm/decoder": "head.decoder",
        "span": "qa_outputs",
    },
)
