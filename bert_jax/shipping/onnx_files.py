"""Writes a model as ONNX files, and runs them. Only this file imports ONNX's packages."""

import dataclasses
import pathlib
import shutil
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import numpy as np

from bert_jax.errors import UserError
from bert_jax.heads import embedding
from bert_jax.heads.head import Head
from bert_jax.heads.registry import HEADS, model_of
from bert_jax.model.encoder import Encoder, Params
from bert_jax.model.graph import CannotWrite, Graph, Output
from bert_jax.runtime import process
from bert_jax.storage.export import class_for
from bert_jax.storage.source import Source, checked_params

try:
    import onnx
    import onnxruntime
    from onnxruntime import quantization
except ImportError as error:
    raise UserError(
        f"An ONNX export needs {error.name}. In the clone, run: pip install '.[onnx]'"
    ) from None

FLOAT_FILE, INT8_FILE = "onnx/model.onnx", "onnx/model_quantized.onnx"
# Old enough for the runtimes in browsers and in other languages' packages.
_OPSET, _IR_VERSION = 17, 8
# A protocol buffer holds 2 GiB at most. Larger weights go in a file beside it.
_MOST_BYTES_INSIDE = 2 * 10**9


@dataclasses.dataclass(frozen=True)
class Portable:
    """A model as a graph, and as the module that must give the same."""

    graph: Graph
    outputs: dict[str, Output]
    model: nn.Module
    # Those of the module, with a head's settings folded in.
    params: Params


def portable(source: Source, encoder_only: bool) -> Portable:
    """With the head that the export's class has. It refuses what it cannot write."""
    config, params = source.config.with_compute(), checked_params(source)
    parts = class_for(source, params, encoder_only)[1]
    names = ["input_ids", "attention_mask"]
    names += ["token_type_ids"] * (config.type_count > 1 and source.tokenizer.second_type > 0)
    graph = Graph(config, dict.fromkeys(names, ("batch", "length")))
    name = next((part for part in parts if part in HEADS), "")
    try:
        if not name:
            outputs = embedding.graph(graph, source.head.pooling, params, source.is_embedding_model)
            encoder = Encoder(dataclasses.replace(config, read_layers=()))
            return Portable(graph, outputs, encoder, params["encoder"])
        if not (write := HEADS[name].graph):
            raise CannotWrite(f"its {HEADS[name].title}")
        params[name] = HEADS[name].converted(params[name], source.head, Head())
        model = model_of(config, dataclasses.replace(source.head, kind=name))
        return Portable(graph, write(graph, params), model, params)
    except CannotWrite as part:
        raise UserError(
            f"{source.name} is of the family {config.family}, and bert_jax cannot write {part} as "
            "ONNX. Export it without --onnx."
        ) from None


def write(model: Portable, file: pathlib.Path) -> None:
    helper, graph = onnx.helper, model.graph
    nodes = [
        helper.make_node(x.operator, x.inputs, [x.output], x.output, **x.attributes)
        for x in graph.nodes
    ]
    nodes += [helper.make_node("Identity", [x.value], [name]) for name, x in model.outputs.items()]
    typed, kinds = helper.make_tensor_value_info, onnx.TensorProto
    inputs = [typed(name, kinds.INT64, shape) for name, shape in graph.inputs.items()]
    outputs = [typed(name, kinds.FLOAT, x.shape) for name, x in model.outputs.items()]
    whole = helper.make_model(
        helper.make_graph(nodes, graph.config.family, inputs, outputs),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="bert_jax",
    )
    for name, array in graph.constants.items():  # `append` refuses a tensor of over 2 GiB.
        whole.graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(array, name))
    file.parent.mkdir(exist_ok=True)
    is_large = sum(array.nbytes for array in graph.constants.values()) > _MOST_BYTES_INSIDE
    weights = file.with_name(f"{file.name}_data")
    onnx.save(whole, file, save_as_external_data=is_large, location=weights.name)
    if is_large:  # Or only its owner could read it, and not a server's account.
        shutil.copymode(file, weights)


def quantise(model: Portable, file: pathlib.Path, target: pathlib.Path) -> None:
    """The weights get 7 bits, since a processor without VNNI would overflow its sums with 8."""
    with process.quiet_logger(""):  # It advises a step that this graph does not need.
        quantization.quantize_dynamic(
            file,
            target,
            op_types_to_quantize=["MatMul", "Gather"],
            nodes_to_quantize=model.graph.heavy,
            per_channel=True,
            reduce_range=True,
        )


class Session:
    """An ONNX file that is ready to run on this machine's processor."""

    def __init__(self, file: pathlib.Path) -> None:
        self._session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
        self._axes = {each.name: len(each.shape) for each in self._session.get_inputs()}
        self.bytes = sum(each.stat().st_size for each in file.parent.glob(f"{file.name}*"))

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """From [rows, length] inputs to [rows, length or 1, outputs], as its module gives them."""
        given = {
            k: inputs[k] if axes == 2 else inputs[k][:, None] for k, axes in self._axes.items()
        }
        found: Any = self._session.run(None, given)
        if len(found) > 1 and found[0].shape == found[1].shape:  # A start and an end.
            return np.stack(found, -1)
        return found[0] if found[0].ndim == 3 else found[0][:, None]
