"""`Encoder` as a `Graph`, from the same config and weights, for rows of one example and padding.

The operators follow the patterns that ONNX Runtime fuses.

Shapes: B rows, L row length, Q queries (L, or 1), D width, H heads, K width of a head.
"""

import functools

import numpy as np

from bert_jax.model import positions
from bert_jax.model.config import LayerKind
from bert_jax.model.encoder import Params
from bert_jax.model.graph import CannotWrite, Graph, Value, graph_of

# Finite, so that two masks can be added.
_MASKED = -1e30


class EncoderGraph:
    def __init__(self, graph: Graph, params: Params) -> None:
        """`params` are the part `encoder`."""
        self.g, self.config, self.params = graph, graph.config, params
        c = self.config
        if any(kind.block or kind.global_weights for kind in c.layer_kinds):
            raise CannotWrite("its sparse attention")
        if any(own := (c.modules.mlp, c.modules.dense, c.modules.after_first)):
            raise CannotWrite(f"its block {next(filter(None, own)).__name__}")
        self._mask = functools.cache(self._additive_mask)
        self._waves = functools.cache(self._rotary_waves)

    def states(self, first_only: bool = False) -> Value:
        """[B, L, D], or with `first_only` [B, 1, D], for which the last layer computes no more."""
        g, c, params = self.g, self.config, self.params
        x = g("Gather", params["tokens"]["embedding"], g.input("input_ids"))
        g.heavy.append(x)
        if "token_type_ids" in g.inputs:
            x = g("Add", x, g("Gather", params["types"]["embedding"], g.input("token_type_ids")))
        elif c.type_count:
            x = g("Add", x, params["types"]["embedding"][0])
        if c.position_table:
            table = params["positions"]["embedding"][c.position_offset :]
            x = g("Add", x, g("Gather", table, g("Unsqueeze", self.positions, [0])))
        x = g.layer_norm(params["embedding_norm"], x) if c.embedding_norm else x
        x = g.dense(params["embedding_projection"], x) if c.embedding_width else x
        for number, name in enumerate(c.stacks["both"]):
            x = self._layer(params[name], number, x, first_only and number == c.layers - 1)
        return g.layer_norm(params["final_norm"], x) if c.final_norm else x

    def _layer(self, params: Params, number: int, x: Value, first_only: bool) -> Value:
        g, c, kind = self.g, self.config, self.config.kind_of(number)

        def norm(where: str, name: str, x: Value) -> Value:
            return g.layer_norm(params[name], x) if kind.norm == where else x

        y = x if number == 0 and not c.first_norm else norm("pre", "attention_norm", x)
        if c.modules.attention:
            y = graph_of(c.modules.attention, "attention")(self, params["attention"], kind, y)
            y = self._rows(y, 1, first_only)
        else:
            y = self._attention(params["attention"], kind, y, first_only)
        x = norm("post", "attention_norm", g("Add", y, self._rows(x, 1, first_only)))
        y = norm("pre", "mlp_norm", x)
        hidden = g.activated(self.dense(params["mlp_in"], y))
        if kind.mlp == "gated":
            hidden = g("Mul", hidden, self.dense(params["mlp_gate"], y))
        return norm("post", "mlp_norm", g("Add", self.dense(params["mlp_out"], hidden), x))

    def _attention(self, params: Params, kind: LayerKind, x: Value, first_only: bool) -> Value:
        c = self.config
        q_BxQxHxK = self.by_head(params["query"], self._rows(x, 1, first_only))
        k_BxLxHxK, v_BxLxHxK = (self.by_head(params[name], x) for name in ("key", "value"))
        if (kind.positions or c.positions) == "rotary":
            cos, sin = self._waves(kind)
            k_BxLxHxK = self._rotated(k_BxLxHxK, cos, sin)
            q_BxQxHxK = q_BxQxHxK if first_only else self._rotated(q_BxQxHxK, cos, sin)
        bias = self._relative_bias if c.relative_buckets else None
        y = self.attend(kind, q_BxQxHxK, k_BxLxHxK, v_BxLxHxK, bias, first_only)
        return self.dense(params["output"], y)

    def attend(
        self, kind: LayerKind, q: Value, k: Value, v: Value, bias: Value | None, first_only: bool
    ) -> Value:
        """As `attention.attend`, with the heads side by side again. `bias` is [..., H, L, L]."""
        g, c = self.g, self.config
        q_BxHxQxK, v_BxHxLxK = (g("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, v))
        scores = g("MatMul", q_BxHxQxK, g("Transpose", k, perm=[0, 2, 3, 1]))
        scores = g("Div", scores, (c.width // c.heads) ** 0.5)
        if bias:
            scores = g("Add", scores, self._rows(bias, -2, first_only))
        scores = g("Add", scores, self._rows(self._mask(kind.window), -2, first_only))
        y_BxHxQxK = g("MatMul", g("Softmax", scores, axis=3), v_BxHxLxK)
        return g("Reshape", g("Transpose", y_BxHxQxK, perm=[0, 2, 1, 3]), [0, 0, c.width])

    def dense(self, params: Params, x: Value) -> Value:
        return self.g.dense(params, x, is_heavy=True)

    def by_head(self, params: Params, x: Value) -> Value:
        c = self.config
        heads = params["kernel"].shape[1] * c.heads // c.width
        y = self.g("Reshape", self.dense(params, x), [0, 0, heads, c.width // c.heads])
        if heads < c.heads:
            y = self.g("Gather", y, np.arange(c.heads) // (c.heads // heads), axis=2)
        return y

    @functools.cached_property
    def positions(self) -> Value:
        """[L]"""
        length = self.g("Gather", self.g("Shape", self.g.input("input_ids")), 1)
        return self.g("Range", 0, length, 1)

    @functools.cached_property
    def distances(self) -> Value:
        """[L, L]: how far each key lies after each query."""
        return self.g("Sub", self.positions, self.g("Unsqueeze", self.positions, [1]))

    def by_distance(self, table: np.ndarray) -> Value:
        """[L, L, ...]. The table's middle row is for a distance of 0. Its ends serve all beyond."""
        g, most = self.g, len(table) // 2
        return g("Gather", table, g("Add", g("Clip", self.distances, -most, most), most))

    @functools.cached_property
    def _relative_bias(self) -> Value:
        table = self.params["relative_bias"]["embedding"]
        by_distance = table[positions.relative_buckets(len(table))]
        return self.g("Transpose", self.by_distance(by_distance), perm=[2, 0, 1])

    def _rows(self, x: Value, axis: int, first_only: bool) -> Value:
        return self.g("Slice", x, [0], [1], [axis]) if first_only else x

    def _additive_mask(self, window: int) -> Value:
        g = self.g
        if window:
            is_far = g("Greater", g("Abs", self.distances), window)
            return g("Add", self._mask(0), g("Where", is_far, _MASKED, 0.0))
        mask = g("Unsqueeze", g("Unsqueeze", g.input("attention_mask"), [1]), [2])
        return g("Mul", g("Sub", 1.0, g("Cast", mask, to=1)), _MASKED)

    def _rotary_waves(self, kind: LayerKind) -> tuple[Value, Value]:
        """As `positions.rotary_angles`. Both are [..., L, 1, K], and the sine has its signs."""
        g, frequencies = self.g, positions.rotary_frequencies(self.config, kind)
        places_Lx1x1 = g("Unsqueeze", g("Cast", self.positions, to=1), [1, 2])
        angles = g("Mul", places_Lx1x1, np.tile(frequencies, 2))
        if kind.rope_growth:
            lengths = g("Unsqueeze", g("ReduceSum", g.mask(), [1]), [2, 3])
            excess = g("Relu", g("Sub", g("Div", lengths, float(kind.rope_length)), 1.0))
            factor = g("Add", g("Mul", excess, float(kind.rope_growth)), 1.0)
            angles = g(
                "Div", angles, g("Pow", factor, np.tile(np.linspace(0, 1, len(frequencies)), 2))
            )
        return g("Cos", angles), g(
            "Mul", g("Sin", angles), np.repeat([-1.0, 1.0], len(frequencies))
        )

    def _rotated(self, x_BxLxHxK: Value, cos: Value, sin: Value) -> Value:
        g, half = self.g, self.config.width // self.config.heads // 2
        a, b = (g("Slice", x_BxLxHxK, [start], [start + half], [3]) for start in (0, half))
        return g("Add", g("Mul", x_BxLxHxK, cos), g("Mul", g("Concat", b, a, axis=3), sin))
