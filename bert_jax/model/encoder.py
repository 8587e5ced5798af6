"""The Transformer encoder of the paper's section 3, and of every family since.

Shapes: B rows, L row length, Q places (indices in a row) that a head reads, D width.
`Seeds` has a dropout seed for each row, and `fold` derives others from them.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.model import long_attention
from bert_jax.model.attention import Attention, Layout
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.layers import INIT, activated, dense, gather, layer_dense, layer_norm
from bert_jax.model.scanned import scan_layers

# Arrays of one shape for each key, with the rows first. The encoder reads four, each [B, L]:
#   token_ids
#   type_ids     0 for sentence A, 1 for sentence B
#   positions    counted from the start of each example, without gaps
#   segment_ids  0 for padding, 1..n for the examples packed in the row, each in one unbroken run
# It may also have `global_places`, [B, G] indices of Longformer's global tokens with L in empty
# slots, and `cls_places`, whose width bounds a row's examples so that BigBird can skip work.
# Tasks add labels, weights and the places that their heads read. A row of zeros counts for nothing.
Batch = Mapping[str, Any]
Params = dict[str, Any]

# One for each of `EncoderConfig.stacks`.
FINAL_NORMS = ("final_norm", "reverse_final_norm")


class Layer(nn.Module):
    config: EncoderConfig
    kind: LayerKind = LayerKind()
    is_first: bool = False

    @nn.compact
    def __call__(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, seeds: Seeds
    ) -> jax.Array:
        c = self.config

        def norm(where: str, name: str, x: jax.Array) -> jax.Array:
            return layer_norm(c, name)(x) if self.kind.norm == where else x

        is_normalised = self.is_first and not c.first_norm
        y_BxLxD = x_BxLxD if is_normalised else norm("pre", "attention_norm", x_BxLxD)
        y_BxQxD = self._attention(y_BxLxD, layout, places_BxQ, fold(seeds, 0))
        y_BxQxD = dropout(y_BxQxD, c.dropout, fold(seeds, 1))
        x_BxQxD = norm("post", "attention_norm", gather(x_BxLxD, places_BxQ) + y_BxQxD)

        y_BxQxD = self._mlp(norm("pre", "mlp_norm", x_BxQxD))
        y_BxQxD = dropout(y_BxQxD, c.dropout, fold(seeds, 2))
        return norm("post", "mlp_norm", x_BxQxD + y_BxQxD)

    @nn.nowrap
    def _attention(
        self, x_BxLxD: jax.Array, layout: Layout, places_BxQ: jax.Array | None, seeds: Seeds
    ) -> jax.Array:
        c, kind = self.config, self.kind
        if c.modules.attention:
            y_BxLxD = c.modules.attention(c, kind, name="attention")(x_BxLxD, layout, seeds)
            return gather(y_BxLxD, places_BxQ).astype(c.dtype)
        is_long = long_attention.is_needed(kind, x_BxLxD.shape[1])
        module = long_attention.LongAttention if is_long else Attention
        return module(c, kind, name="attention")(x_BxLxD, layout, places_BxQ, seeds)

    @nn.nowrap
    def _mlp(self, x: jax.Array) -> jax.Array:
        c = self.config
        if c.modules.mlp:
            return c.modules.mlp(c, name="mlp")(x).astype(c.dtype)
        hidden = activated(c, layer_dense(c, c.mlp_width, "mlp_in")(x))
        if self.kind.mlp == "gated":
            hidden *= layer_dense(c, c.mlp_width, "mlp_gate")(x)
        return layer_dense(c, c.width, "mlp_out")(hidden)


class Encoder(nn.Module):
    config: EncoderConfig
    # The parameters of another encoder, whose embedding tables this one reads in place of its own.
    tables: Params | None = None

    @nn.compact
    def __call__(
        self, batch: Batch, seeds: Seeds = None, places: jax.Array | None = None
    ) -> jax.Array:
        """The last hidden states: [B, L, D], or [B, Q, D] at the [B, Q] row indices in `places`.

        With `places`, the last layer computes nothing that no head reads. The states of several
        `config.read_layers`, and then of several `config.stacks`, lie side by side.
        """
        c = self.config
        seeds = None if c.frozen else seeds
        x = self._embed("tokens", c.vocab_size, batch["token_ids"])
        if c.type_count:  # With one type, as in RoBERTa, sentence B has it too.
            x += self._embed("types", c.type_count, batch["type_ids"] % c.type_count)
        if c.position_table:
            offset = c.position_offset
            x += self._embed("positions", c.max_positions + offset, batch["positions"] + offset)
        x = layer_norm(c, "embedding_norm")(x) if c.embedding_norm else x.astype(c.dtype)
        x = dropout(x, c.dropout, fold(seeds, 0))
        if c.embedding_width:
            x = dense(c, c.width, "embedding_projection")(x)

        tables = {
            name: nn.Embed(*shape, embedding_init=INIT, name=name).embedding
            for name, shape in c.shared_tables().items()
        }
        if c.modules.normed_tables:
            tables = {name: layer_norm(c, f"{name}_norm")(table) for name, table in tables.items()}
        global_places, starts = batch.get("global_places"), batch.get("cls_places")
        layout = Layout(
            batch["segment_ids"], batch["positions"], global_places, starts, tables or None
        )
        read = []
        # There is one stack of layers, except in a model that has one for each direction.
        for number, (direction, names) in enumerate(c.stacks.items()):
            layer_seeds = [fold(seeds, number * c.layers + i + 1) for i in range(c.layers)]
            one_way = dataclasses.replace(c, direction=direction)
            states = self._stack(one_way, names, x, layout, places, layer_seeds)
            if c.final_norm:
                states[-1] = layer_norm(c, FINAL_NORMS[number])(states[-1])
            for i in c.read_layers or (c.layers,):
                read.append(states[i] if i == c.layers else gather(states[i], places))
        x = jnp.concatenate(read, axis=-1)
        return jax.lax.stop_gradient(x) if c.frozen else x

    def token_table(self) -> jax.Array:
        """The [vocabulary, width] embeddings, for a head that is tied to them."""
        return (self.tables or self.variables["params"])["tokens"]["embedding"]

    @nn.nowrap
    def _embed(self, name: str, size: int, ids_BxL: jax.Array) -> jax.Array:
        if self.tables:
            return jnp.take(self.tables[name]["embedding"], ids_BxL, axis=0)
        return nn.Embed(size, self.config.table_width, embedding_init=INIT, name=name)(ids_BxL)

    @nn.nowrap
    def _stack(
        self,
        c: EncoderConfig,
        names: Sequence[str],
        x: jax.Array,
        layout: Layout,
        places: jax.Array | None,
        seeds: Sequence[Seeds],
    ) -> list[jax.Array]:
        """The embeddings, and each layer's states. Layers of one name have one set of weights."""
        states, layer = [x], nn.remat(Layer) if c.remat else Layer
        modules: dict[str, nn.Module] = {}

        def unroll(stop: int) -> None:
            for i in range(len(states) - 1, stop):
                if names[i] not in modules:
                    modules[names[i]] = layer(c, c.kind_of(i), i == 0, name=names[i])
                layer_places = places if i == c.layers - 1 else None
                states.append(modules[names[i]](states[-1], layout, layer_places, seeds[i]))

        if c.modules.after_first:
            modules[names[0]] = layer(c, c.kind_of(0), True, name=names[0])
            y = modules[names[0]](x, layout, None, seeds[0])
            y = c.modules.after_first(c, name="after_first")(x, y, layout, fold(seeds[0], 3))
            states.append(gather(y, places if c.layers == 1 else None))

        # Without `scan`, what follows is only `unroll(c.layers)`. With it, the frozen layers are
        # one loop and the others another, but for the last, and a first one with fewer weights.
        period = len(c.layer_kinds)
        for stop in min(c.frozen_layers or 0, c.layers - 1), c.layers - 1:
            first = max(len(states) - 1, int(not c.first_norm))
            if c.scan and (repeats := (stop - first) // period) > 1 and not self.is_initializing():
                unroll(first)
                looped = slice(first, first + repeats * period)
                weights = [self.variables["params"][name] for name in names[looped]]
                layers = [Layer(c, c.kind_of(first + i), parent=None) for i in range(period)]
                states += scan_layers(c, layers, weights, states[-1], layout, seeds[looped])
            unroll(stop)
        unroll(c.layers)
        return states
