"""DeBERTa-v2 and v3 (He et al. 2021, 2023), and with them mDeBERTa.

Its attention is "disentangled": to each score of a query and a key, it adds one of the query and
their distance, and one of the key and their distance.

Shapes: B rows, L row length, D width, H heads, K width of a head, R distances, N blocks.
"""

import dataclasses
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bert_jax.families import bert
from bert_jax.families.family import Json
from bert_jax.model import tuning
from bert_jax.model.attention import Layout, attend, attention_mask
from bert_jax.model.config import Blocks, EncoderConfig, LayerKind, register_blocks
from bert_jax.model.dropout import Seeds, dropout
from bert_jax.model.encoder import Params
from bert_jax.model.encoder_graph import EncoderGraph
from bert_jax.model.graph import Value
from bert_jax.model.layers import INIT, gelu, layer_dense, layer_norm

_BLOCK = 128


class DisentangledAttention(nn.Module):
    config: EncoderConfig
    kind: LayerKind

    @nn.compact
    def __call__(self, x_BxLxD: jax.Array, layout: Layout, seeds: Seeds) -> jax.Array:
        c, length = self.config, x_BxLxD.shape[1]
        query, key, value = (layer_dense(c, c.width, name) for name in ("query", "key", "value"))

        def by_head(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:-1], c.heads, -1)

        # The sum of three terms is scaled to vary as one does.
        q_BxLxHxK, k_BxLxHxK = by_head(query(x_BxLxD)) * 3**-0.5, by_head(key(x_BxLxD))
        # An example lies in one run, so a distance in the row is that in the example. The table has
        # no dropout: one mask for the whole batch would tie a row's result to the other rows.
        ahead = np.arange(1 - length, length + 1)
        key_rows, query_rows = _table_rows(c, -ahead), _table_rows(c, ahead)
        first, last = min(key_rows[-1], query_rows[0]), max(key_rows[0], query_rows[-1])
        table = (layout.tables or {})["distances"][first : last + 1]
        k_RxHxK = by_head(key(table))[key_rows - first]
        q_RxHxK = by_head(query(table))[query_rows - first] * 3**-0.5

        bias = _by_distance(c, q_BxLxHxK, k_RxHxK) + _by_distance(c, k_BxLxHxK, q_RxHxK).mT
        mask = attention_mask(c, self.kind, layout, layout)
        y_BxLxHxK, weights = attend(
            c, q_BxLxHxK, k_BxLxHxK, by_head(value(x_BxLxD)), mask, bias, seeds
        )
        self.sow("intermediates", "weights", weights)
        return layer_dense(c, c.width, "output")(y_BxLxHxK.reshape(x_BxLxD.shape))

    @staticmethod
    def graph(encoder: EncoderGraph, params: Params, kind: LayerKind, x: Value) -> Value:
        """The same for ONNX. The runtime computes the table's keys and queries once, on loading."""
        g, c, shared = encoder.g, encoder.config, encoder.params
        q, k, v = (encoder.by_head(params[name], x) for name in ("query", "key", "value"))
        table = g.layer_norm(shared["distances_norm"], g.constant(shared["distances"]["embedding"]))
        ahead = np.arange(1 - c.max_positions, c.max_positions)

        def term(x_BxLxHxK: Value, name: str, rows: np.ndarray) -> Value:
            """As `_by_distance`, from the products with only the rows that this length needs."""
            by_head = g("Reshape", g.dense(params[name], table), [0, c.heads, -1])
            picks = encoder.by_distance(rows)
            first = g("ReduceMin", g("Reshape", picks, [-1]))
            stop = g("Add", g("ReduceMax", g("Reshape", picks, [-1])), 1)
            table_HxKxR = g("Slice", g("Transpose", by_head, perm=[1, 2, 0]), first, stop, [2])
            products = g("MatMul", g("Transpose", x_BxLxHxK, perm=[0, 2, 1, 3]), table_HxKxR)
            shape = g("Concat", g("Shape", products, end=2), [1, 1], axis=0)
            return g("GatherElements", products, g("Expand", g("Sub", picks, first), shape), axis=3)

        of_keys = g("Transpose", term(k, "query", _table_rows(c, ahead)), perm=[0, 1, 3, 2])
        bias = g("Add", term(q, "key", _table_rows(c, -ahead)), of_keys)
        bias = g("Mul", bias, (3 * c.width // c.heads) ** -0.5)
        y = encoder.attend(kind, g("Mul", q, 3**-0.5), k, v, bias, first_only=False)
        return encoder.dense(params["output"], y)


def _by_distance(config: EncoderConfig, x_BxLxHxK: jax.Array, table_RxHxK: jax.Array) -> jax.Array:
    """[B, H, L, L]: at (i, j), the product of x[i] with the table's vector for j - i.

    A block of S tokens meets the L + S distances that it needs. Read in rows that are one shorter,
    row i of those products moves i places to the right, which takes the place of a gather.
    """
    rows, length, heads, width = x_BxLxHxK.shape
    size = length if length % _BLOCK else _BLOCK
    blocks = length // size
    needed_NxR = np.arange(length - size, -1, -size)[:, None] + np.arange(length + size)
    x_HxNxBxSxK = x_BxLxHxK.reshape(rows, blocks, size, heads, width).transpose(3, 1, 0, 2, 4)
    products = jnp.matmul(
        x_HxNxBxSxK.reshape(heads, blocks, -1, width),
        (table_RxHxK * width**-0.5)[needed_NxR].transpose(2, 0, 3, 1),
        precision=tuning.precision(config),
        preferred_element_type="float32",
    )
    moved = products.reshape(heads, blocks, rows, -1)[..., size - 1 : -1]
    y_HxNxBxSxL = moved.reshape(heads, blocks, rows, size, -1)[..., :length]
    return y_HxNxBxSxL.transpose(2, 0, 1, 3, 4).reshape(rows, heads, length, length)


def _table_rows(config: EncoderConfig, distances: np.ndarray) -> np.ndarray:
    """A row for each near distance, and rows that widen logarithmically for the far ones."""
    settings, span = dict(config.block_settings), _tables(config)["distances"][0] // 2
    if settings["buckets"]:
        near = span // 2
        ratios = np.maximum(abs(distances), near).astype(np.float32) / near
        steps = np.log(ratios) / np.log(np.float32((settings["farthest"] - 1) / near)) * (near - 1)
        far = np.sign(distances) * (near + np.ceil(steps).astype(int))
        distances = np.where(abs(distances) <= near, distances, far)
    return np.clip(distances + span, 0, 2 * span - 1)


def _tables(config: EncoderConfig) -> dict[str, tuple[int, int]]:
    settings = dict(config.block_settings)
    return {"distances": (2 * (settings["buckets"] or settings["farthest"]), config.width)}


class Convolution(nn.Module):
    """In v2, a convolution over the embeddings is added to the first layer's states."""

    config: EncoderConfig

    @nn.compact
    def __call__(
        self, x_BxLxD: jax.Array, states_BxLxD: jax.Array, layout: Layout, seeds: Seeds
    ) -> jax.Array:
        c, settings, length = self.config, dict(self.config.block_settings), x_BxLxD.shape[1]
        size = settings["convolution"]
        near_LxS = np.arange(length)[:, None] + np.arange(size) - size // 2
        is_seen_BxLxS = layout.segments[:, near_LxS % length] == layout.segments[..., None]
        is_seen_BxLxS &= near_LxS == near_LxS % length
        x_BxLxSxD = jnp.where(is_seen_BxLxS[..., None], x_BxLxD[:, near_LxS % length], 0)
        y_BxLxD = nn.DenseGeneral(
            c.width,
            axis=(-2, -1),
            dtype=c.dtype,
            precision=tuning.precision(c),
            kernel_init=INIT,
            name="convolution",
        )(x_BxLxSxD)
        y_BxLxD = dropout(y_BxLxD, c.dropout, seeds)
        y_BxLxD = gelu(c, y_BxLxD) if settings["activation"] == "gelu" else jnp.tanh(y_BxLxD)
        return layer_norm(c, "norm")(states_BxLxD + y_BxLxD)


_V3 = register_blocks(
    Blocks("deberta", attention=DisentangledAttention, tables=_tables, normed_tables=True)
)
_V2 = register_blocks(dataclasses.replace(_V3, name="deberta-v2", after_first=Convolution))

# What all releases have, and what transformers takes for a key that is left out.
_RELEASED = {"relative_attention": True, "share_att_key": True, "norm_rel_ebd": "layer_norm"}
_DEFAULTS = {"relative_attention": False, "share_att_key": False, "norm_rel_ebd": "none"}
_DEFAULTS |= {"type_vocab_size": 0, "layer_norm_eps": 1e-7, "position_biased_input": True}


def _respell_config(theirs: Json) -> Json:
    terms = theirs.get("pos_att_type") or ""
    terms = re.findall(r"\w+", terms.lower()) if isinstance(terms, str) else terms
    return {**_DEFAULTS, **theirs, "pos_att_type": sorted(terms)}


def _read_config(theirs: Json) -> Json:
    ours = bert.read_config(theirs)
    sizes = dict.fromkeys(("embedding_size", "pooler_hidden_size"), ours["width"])
    for key, size in (sizes | {"attention_head_size": ours["width"] // ours["heads"]}).items():
        if theirs.get(key, size) != size:
            raise ValueError(f"{key} is {theirs[key]}, and bert_jax has only {size}")
    farthest = theirs.get("max_relative_positions", -1)
    settings = {
        "buckets": max(theirs.get("position_buckets", 0), 0),
        "farthest": farthest if farthest > 0 else ours["max_positions"],
    }
    if (size := theirs.get("conv_kernel_size", 0)) > 0:
        settings |= {"convolution": size, "activation": theirs.get("conv_act", "tanh")}
    return ours | {
        "position_table": theirs["position_biased_input"],
        "family_blocks": (_V2 if size > 0 else _V3).name,
        "block_settings": settings,
    }


def _write_config(config: EncoderConfig) -> Json:
    settings = dict(config.block_settings)
    return {
        **bert.write_config(config),
        **_RELEASED,
        "pos_att_type": ["c2p", "p2c"],
        "position_biased_input": config.position_table,
        "position_buckets": settings["buckets"] or -1,
        "max_relative_positions": settings["farthest"],
        "conv_kernel_size": settings.get("convolution", 0),
        "conv_act": settings.get("activation", "tanh"),
        "legacy": True,  # It names the MLM head as BERT does.
    }


def _respell_tensor(theirs: Json, name: str) -> str:
    """The releases hold more of their pre-training, which no class of transformers can use."""
    if theirs.get("legacy") is False and "DebertaV2ForMaskedLM" in theirs.get("architectures", ()):
        name = re.sub(r"^lm_predictions\.lm_head\.(?!bias)", "cls.predictions.transform.", name)
        name = name.replace("lm_predictions.lm_head.", "cls.predictions.")
    is_unused = re.search(r"^(lm|mask)_predictions\.|\._weight$", name) or (
        "position_embeddings" in name and not theirs["position_biased_input"]
    )
    return "" if is_unused else name


DEBERTA = dataclasses.replace(
    bert.BERT,
    name="deberta-v2",
    fields={
        "type_count": 0,
        "position_table": False,
        "norm_epsilon": 1e-7,
        "pooler": "gelu",
        "family_blocks": _V3.name,
        "block_settings": {"buckets": 256, "farthest": 512},
    },
    student="",
    class_name="DebertaV2",
    classes=(*bert.TASK_CLASSES, bert.MASKED_LM, bert.WITHOUT_POOLER),
    respell_config=_respell_config,
    respell_tensor=_respell_tensor,
    read_config=_read_config,
    write_config=_write_config,
    supported={
        **{key: (value,) for key, value in _RELEASED.items()},
        "pos_att_type": (["c2p", "p2c"],),
        "pooler_hidden_act": ("gelu",),
        "conv_act": ("tanh", "gelu"),
        "conv_kernel_size": (0, 1, 3, 5, 7),
        "conv_groups": (1,),
    },
    known_keys=(
        *bert.BERT.known_keys,
        *("position_biased_input", "position_buckets", "max_relative_positions", "legacy"),
        *("pooler_hidden_size", "attention_head_size", "pooler_dropout", "cls_dropout"),
    ),
    activations={"gelu": "erf"},
    modules={
        **bert.MODULES,
        **bert.layer_modules(
            "encoder.layer.#",
            query="attention.self.query_proj",
            key="attention.self.key_proj",
            value="attention.self.value_proj",
        ),
        "encoder/distances": "encoder.rel_embeddings",
        "encoder/distances_norm": "encoder.LayerNorm",
        "encoder/after_first/convolution": "encoder.conv.conv",
        "encoder/after_first/norm": "encoder.conv.LayerNorm",
    },
    pooler_in_encoder=False,
    absent_heads={
        "mlm": "The released DeBERTa-v3 was trained to tell replaced tokens from real ones, and v2 "
        "through a decoder that transformers lacks, so neither can fill a mask."
    },
    prefix="deberta",
)
