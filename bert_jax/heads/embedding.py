"""Makes one vector of each text, as the modules of sentence-transformers do.

Shapes: B rows, L row length, E example slots in a row, D width.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.errors import UserError
from bert_jax.heads.head import Head, Pooling
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.encoder_graph import EncoderGraph
from bert_jax.model.graph import Graph, Output, Value
from bert_jax.model.pooling import example_mask, weighted_sum
from bert_jax.scoring.nearest import normalized
from bert_jax.text.tokenizer import Tokenizer

# `Head.kind` of a model that was trained for its vectors.
NAME = "embedding"
POOLINGS = ("mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": functools.partial(jax.nn.gelu, approximate=False),
    "Sigmoid": jax.nn.sigmoid,
    "SiLU": jax.nn.silu,
}

# For each Dense step, its number among the steps, its width, and whether it has a bias.
DenseShapes = tuple[tuple[int, int, bool], ...]


def dense_shapes(config: EncoderConfig, pooling: Pooling, layers: Mapping[str, Any]) -> DenseShapes:
    """`layers` is the part `projection` of the parameters."""
    width, found = config.output_width * len(pooling.mode.split("+")), []
    for number, step in enumerate(pooling.steps):
        if step != "Normalize":
            own = layers[str(number)]
            if own["kernel"].shape[0] != width:
                shape = own["kernel"].shape[::-1]
                raise UserError(f"A Dense layer has the shape {shape}, and gets {width} numbers.")
            found.append((number, width := own["kernel"].shape[1], "bias" in own))
    return tuple(found)


def prompt_tokens(tokenizer: Tokenizer, pooling: Pooling, prompt: str) -> int:
    """Those that pooling leaves out, with [CLS]."""
    if pooling.include_prompt or not prompt:
        return 0
    return len(tokenizer.tokenize(pooling.prepared(prompt, "")).ids) - len(tokenizer.frame(1).after)


class Projection(nn.Module):
    """The steps after pooling."""

    pooling: Pooling
    shapes: DenseShapes

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        layers = {
            number: nn.Dense(width, bias, precision="highest", name=str(number))
            for number, width, bias in self.shapes
        }
        for number, step in enumerate(self.pooling.steps):
            x = ACTIVATIONS[step](layers[number](x)) if number in layers else normalized(x)
        return normalized(x) if self.pooling.normalize else x


class Embedder(nn.Module):
    """Gives [B, E, width] vectors."""

    config: EncoderConfig
    pooling: Pooling = Pooling()
    shapes: DenseShapes = ()
    # The tokens of a prompt that pooling leaves out, for each value of `batch["prompts"]`.
    skipped: tuple[int, ...] = (0,)

    @property
    def width(self) -> int:
        pooled = self.config.output_width * len(self.pooling.mode.split("+"))
        return self.shapes[-1][1] if self.shapes else pooled

    @nn.compact
    def __call__(self, batch: Batch, seeds: Seeds = None) -> jax.Array:
        encoder, starts_BxE = Encoder(self.config, name="encoder"), batch["cls_places"]
        inside_BxExL = example_mask(batch)
        last_BxE = jnp.maximum(inside_BxExL.sum(-1) - 1, 0)
        first_BxE = jnp.minimum(jnp.array(self.skipped)[batch.get("prompts", 0)], last_BxE)
        if self.pooling.mode == "cls":  # The last layer need compute nothing else.
            x_BxExD = encoder(batch, seeds, starts_BxE + first_BxE).astype(jnp.float32)
        else:
            x_BxLxD = encoder(batch, seeds).astype(jnp.float32)
            positions_Bx1xL = batch["positions"][:, None]
            inside_BxExL &= positions_Bx1xL >= first_BxE[..., None]
            weights = {
                "cls": positions_Bx1xL == first_BxE[..., None],
                "lasttoken": positions_Bx1xL == last_BxE[..., None],
                "weightedmean": positions_Bx1xL + 1,
            }
            x_BxExD = jnp.concatenate(
                [
                    _pooled(mode, x_BxLxD, inside_BxExL * weights.get(mode, 1.0))
                    for mode in self.pooling.mode.split("+")
                ],
                -1,
            )
        return Projection(self.pooling, self.shapes, name="projection")(x_BxExD)


def _pooled(mode: str, x_BxLxD: jax.Array, weights_BxExL: jax.Array) -> jax.Array:
    total_BxEx1 = weights_BxExL.sum(-1, keepdims=True)
    if mode == "max":
        slots = weights_BxExL.shape[1]
        slot_BxL = jnp.where(weights_BxExL.any(1), weights_BxExL.argmax(1), slots)
        top_BxExD = jax.vmap(lambda x, at: jax.ops.segment_max(x, at, slots))(x_BxLxD, slot_BxL)
        return jnp.where(total_BxEx1 > 0, top_BxExD, 0)
    return weighted_sum(x_BxLxD, weights_BxExL, 0.5 if mode == "mean_sqrt_len_tokens" else 1)


def graph(g: Graph, pooling: Pooling, params: Params, has_vectors: bool) -> dict[str, Output]:
    """For ONNX: the states, and the vectors where they are a plain mean or the first state."""
    states, width = EncoderGraph(g, params["encoder"]).states(), g.config.width
    outputs = {"last_hidden_state": Output(states, ("batch", "length", width))}
    if not (has_vectors and pooling.mode in ("mean", "cls") and pooling.include_prompt):
        return outputs
    x = g.mean(states) if pooling.mode == "mean" else g.first(states)
    for number, step in enumerate([*pooling.steps, *["Normalize"] * pooling.normalize]):
        if step == "Normalize":
            x = g("LpNormalization", x)
        else:
            layer = params["projection"][str(number)]
            x, width = _activated(g, step, g.dense(layer, x)), layer["kernel"].shape[1]
    if 0 < pooling.dimensions < width:
        x, width = g("Slice", x, [0], [pooling.dimensions], [1]), pooling.dimensions
    return outputs | {"sentence_embedding": Output(x, ("batch", width))}


def _activated(g: Graph, name: str, x: Value) -> Value:
    if name == "SiLU":
        return g("Mul", x, g("Sigmoid", x))
    return g.gelu(x, "erf") if name == "GELU" else g(name.capitalize(), x)


def with_pooling_of(head: Head, before: Head) -> Head:
    """An embedding model that is trained for something else still embeds as it did."""
    pooling = before.pooling
    if pooling == Pooling() or head.pooling != Pooling() or head.kind == NAME:
        return head
    if set(pooling.steps) - {"Normalize"}:
        cause = "Training left out the Dense layer of the embedding model that it began with."
        pooling = Pooling(refusal=cause)
    length = head.max_length or before.max_length
    return dataclasses.replace(head, pooling=pooling, max_length=length)
