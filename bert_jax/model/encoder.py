"""The post-LayerNorm Transformer encoder of the paper's section 3.

Shapes: B rows, L row length, Q places read, D width.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.model.attention import Attention
from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.layers import INIT, dense, gather, gelu, layer_norm

# Arrays of one shape for each key, with the rows first. The encoder reads four, each [B, L]:
#   token_ids
#   type_ids     0 for sentence A, 1 for sentence B
#   positions    counted from the start of each example
#   segment_ids  0 for padding, 1..n for the examples packed in the row
# Tasks add labels, weights and the places that their heads read. A row of zeros counts for nothing.
Batch = Mapping[str, Any]
Params = dict[str, Any]


class Layer(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(
        self,
        x_BxLxD: jax.Array,
        segments_BxL: jax.Array,
        positions_BxL: jax.Array,
        places_BxQ: jax.Array | None,
        seeds: Seeds,
    ) -> jax.Array:
        c = self.config
        y_BxQxD = Attention(c, name="attention")(
            x_BxLxD, segments_BxL, positions_BxL, places_BxQ, fold(seeds, 0)
        )
        y_BxQxD = dropout(y_BxQxD, c.dropout, fold(seeds, 1))
        x_BxQxD = layer_norm(c, "attention_norm")(gather(x_BxLxD, places_BxQ) + y_BxQxD)
        y_BxQxD = dense(c, c.width, "mlp_out")(gelu(c, dense(c, c.mlp_width, "mlp_in")(x_BxQxD)))
        y_BxQxD = dropout(y_BxQxD, c.dropout, fold(seeds, 2))
        return layer_norm(c, "mlp_norm")(x_BxQxD + y_BxQxD)


class Encoder(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(
        self, batch: Batch, seeds: Seeds = None, places: jax.Array | None = None
    ) -> jax.Array:
        """The last hidden states: [B, L, D], or [B, Q, D] at the given [B, Q] places.

        With `places`, the last layer computes nothing that no head reads. With
        `config.read_layers`, the states are those layers', side by side.
        """
        c = self.config
        seeds = None if c.frozen else seeds

        def embed(name: str, size: int, ids_BxL: jax.Array) -> jax.Array:
            return nn.Embed(size, c.width, embedding_init=INIT, name=name)(ids_BxL)

        x = embed("tokens", c.vocab_size, batch["token_ids"])
        if c.type_count:
            x += embed("types", c.type_count, batch["type_ids"])
        x += embed("positions", c.max_positions, batch["positions"])
        x = dropout(layer_norm(c, "embedding_norm")(x), c.dropout, fold(seeds, 0))

        context = batch["segment_ids"], batch["positions"]
        layer = nn.remat(Layer) if c.remat else Layer
        states = [x]
        if c.scan and c.layers > 2 and not self.is_initializing():
            states += self._scan_all_but_last(x, context, seeds)
        for i in range(len(states) - 1, c.layers):
            its_places = places if i == c.layers - 1 else None
            x = layer(c, name=f"layer_{i}")(states[-1], *context, its_places, fold(seeds, i + 1))
            states.append(x)
        if c.read_layers:
            read = [x if i == c.layers else gather(states[i], places) for i in c.read_layers]
            x = jnp.concatenate(read, axis=-1)
        return jax.lax.stop_gradient(x) if c.frozen else x

    def _scan_all_but_last(self, x: jax.Array, context: Any, seeds: Seeds) -> list[jax.Array]:
        """The weights are stacked only here, so that they are stored and updated by layer."""
        c = self.config
        layers = [
            (self.variables["params"][f"layer_{i}"], fold(seeds, i + 1))
            for i in range(c.layers - 1)
        ]

        def one(x: jax.Array, own: Any) -> Any:
            y = Layer(c, parent=None).apply({"params": own[0]}, x, *context, None, own[1])
            return y, y if c.read_layers else None

        # A loop would store every value that the backward pass reads, masks and attention weights
        # too. It is quicker to keep only the results of the dense layers, and compute the rest.
        kept = None if c.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
        x, each = jax.lax.scan(jax.checkpoint(one, prevent_cse=False, policy=kept), x, stacked)
        return list(each) if c.read_layers else [x] * len(layers)

    def token_table(self) -> jax.Array:
        """The [vocabulary, D] embeddings, for a head that is tied to them."""
        return self.variables["params"]["tokens"]["embedding"]
