"""A graph of ONNX operators as plain data, and the basic layers in it. It imports no ONNX."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params

# The name of a tensor in the graph.
Value = str


class CannotWrite(Exception):
    """Names the part of a model that has no form as a graph."""


class Node(NamedTuple):
    operator: str
    inputs: list[Value]
    output: Value
    attributes: dict[str, Any]


class Output(NamedTuple):
    value: Value
    # A size, or the name of a free one, for each axis.
    shape: tuple[int | str, ...]


@dataclasses.dataclass
class Graph:
    """Its inputs are int64, and named as transformers names them."""

    config: EncoderConfig
    # The axes of each input.
    inputs: dict[str, tuple[str, ...]]
    nodes: list[Node] = dataclasses.field(default_factory=list)
    constants: dict[Value, np.ndarray] = dataclasses.field(default_factory=dict)
    # For each input, the value that the encoder reads, where that is another one.
    replaced: dict[str, Value] = dataclasses.field(default_factory=dict)
    # The products with the weights of the encoder's layers, and the lookups in its token table.
    # They are nearly all of the time and the size, and the only ones that int8 changes.
    heavy: list[Value] = dataclasses.field(default_factory=list)
    _names: dict[int, tuple[Any, Value]] = dataclasses.field(default_factory=dict)

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> Value:
        """Adds an operator of opset 17. An input that is not a `Value` becomes a constant."""
        names = [x if isinstance(x, Value) else self.constant(x) for x in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(Node(operator, names, output, attributes))
        return output

    def constant(self, value: Any) -> Value:
        """As float32 or int64. An array that is given again, as in shared layers, is kept once."""
        if id(value) not in self._names or not isinstance(value, np.ndarray):
            array, name = np.asarray(value), f"constant_{len(self.constants)}"
            self.constants[name] = array.astype(
                "i8" if array.dtype.kind == "i" else "f4", copy=False
            )
            self._names[id(value)] = value, name
        return self._names[id(value)][1]

    def input(self, name: str) -> Value:
        return self.replaced.get(name, name)

    def dense(self, params: Params, x: Value, is_heavy: bool = False) -> Value:
        y = self("MatMul", x, params["kernel"])
        self.heavy += [y] * is_heavy
        return self("Add", y, params["bias"]) if "bias" in params else y

    def layer_norm(self, params: Params, x: Value) -> Value:
        epsilon, scale = self.config.norm_epsilon, params["scale"]
        if self.config.rms_norm:
            squares = self("ReduceMean", self("Pow", x, 2.0), axes=[-1])
            return self("Mul", self("Div", x, self("Sqrt", self("Add", squares, epsilon))), scale)
        bias = params.get("bias", np.zeros_like(scale))
        return self("LayerNormalization", x, scale, bias, epsilon=epsilon, axis=-1)

    def gelu(self, x: Value, form: str = "") -> Value:
        """In the order of operations that ONNX Runtime fuses."""
        if (form or self.config.gelu) == "erf":
            gate = self("Add", self("Erf", self("Div", x, 2**0.5)), 1.0)
            return self("Mul", self("Mul", x, gate), 0.5)
        cubic = self("Add", x, self("Mul", self("Pow", x, 3.0), 0.044715))
        gate = self("Add", self("Tanh", self("Mul", cubic, (2 / np.pi) ** 0.5)), 1.0)
        return self("Mul", self("Mul", x, 0.5), gate)

    def activated(self, x: Value) -> Value:
        if self.config.activation == "silu":
            return self("Mul", x, self("Sigmoid", x))
        return self.gelu(x)

    def transformed(self, params: Params, x: Value) -> Value:
        return self.layer_norm(params["norm"], self.activated(self.dense(params["transform"], x)))

    def pooled(self, params: Params, x: Value, kind: str = "") -> Value:
        """As `pooling.pool`. `params` are those of the whole model."""
        if (kind := kind or self.config.pooler) == "none":
            return x
        if kind == "transform":
            return self.transformed(params["pooler"], x)
        x = self.dense(params["pooler"], x)
        return self.gelu(x) if kind == "gelu" else self("Relu" if kind == "relu" else "Tanh", x)

    def mask(self) -> Value:
        """[rows, length]: 1 for a token and 0 for padding, as float32."""
        return self("Cast", self.input("attention_mask"), to=1)

    def mean(self, x_BxLxD: Value) -> Value:
        """[rows, width], over the tokens."""
        mask_BxLx1 = self("Unsqueeze", self.mask(), [2])
        total = self("ReduceSum", self("Mul", x_BxLxD, mask_BxLx1), [1], keepdims=0)
        return self("Div", total, self("ReduceSum", mask_BxLx1, [1], keepdims=0))

    def first(self, x_BxLxD: Value) -> Value:
        return self("Gather", x_BxLxD, 0, axis=1)


def graph_of(module: type, part: str) -> Any:
    """One of `Blocks` is written by a static method of its own, named `graph`."""
    if not hasattr(module, "graph"):
        raise CannotWrite(f"its {part} ({module.__name__})")
    return module.graph
