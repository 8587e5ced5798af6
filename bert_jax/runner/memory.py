"""A device's memory in a step, by arithmetic. benchmarks/README.md says how near it comes."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

import jax
import jax.extend
from jax.sharding import AbstractMesh

from bert_jax.model import long_attention
from bert_jax.model.roles import roles
from bert_jax.model.tuning import on_cpu
from bert_jax.runtime import devices
from bert_jax.training.step import State
from bert_jax.training.task import Arrays, Task

# The bytes that the backward pass keeps of each attention score, fitted to the compiler's figures.
_BYTES_OF_SCORE, _BYTES_OF_SCORE_ON_CPU = 3.4, 10
_KERNEL_CALLS = ("pallas_call", "dot_product_attention")
# Splash attention stores a float32 sum for each query and head, padded to a whole tile.
_BYTES_OF_SPLASH_SUM = 4 * 128


def tree_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def chip_memory(
    task: Task,
    state: State,
    batch: Arrays,
    rows_in_chunk: int,
    fsdp: int,
    accumulation: int,
    is_training: bool = True,
) -> dict[str, int]:
    """The bytes by what they hold. `state` is abstract, and `batch` gives the rows' shapes."""
    c, length = task.encoder, batch["token_ids"].shape[1]
    size = jax.numpy.dtype(c.dtype).itemsize
    mesh: Any = AbstractMesh((1, fsdp), devices.AXES)
    shardings = jax.tree.leaves(devices.state_shardings(mesh, state))
    stored = sum(
        math.prod(sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf, sharding in zip(jax.tree.leaves(state), shardings, strict=True)
    )

    # A chip holds all the weights while it computes, and a loop holds the layers' once more.
    def in_use(params: Any) -> int:
        def each(leaf: Any, role: Any) -> int:
            return leaf.size * (size if role.is_encoder_kernel else 4)

        return sum(jax.tree.leaves(jax.tree.map(each, params, roles(params, c))))

    trained = task.trained(state.params) if is_training else {}
    weights = in_use(state.params) * (1 + c.scan)
    # Unrolled, a layer's gradient is reduced as soon as it is there.
    gradients = in_use(trained) * (1 if c.scan else 0.25) + tree_bytes(trained) * (accumulation > 1)

    row = {key: value[:1] for key, value in batch.items()}
    traced = jax.make_jaxpr(lambda params: task.apply(params, row, None))(state.params)
    operations = list(_operations(traced.jaxpr))
    # A head that gives some tokens global attention has no kernel.
    fused = any(each.primitive.name.startswith(_KERNEL_CALLS) for each in operations)
    kinds = [c.kind_of(layer) for layer in range(c.layers)]
    keys = statistics.fmean(long_attention.keys_held(kind, length) for kind in kinds)
    keys = length if c.modules.attention else keys
    of_score = _BYTES_OF_SCORE_ON_CPU if on_cpu(c) else _BYTES_OF_SCORE * size / 2
    scores = c.heads * (_BYTES_OF_SPLASH_SUM if fused else of_score * keys)
    mlp_width = c.mlp_width * statistics.fmean(1 + (kind.mlp == "gated") for kind in kinds)
    matmuls = size * (7 * c.width + mlp_width)
    whole_layer = size * (7 * c.width + 2 * mlp_width) + scores
    kept = size * c.width if c.remat else matmuls if c.scan else whole_layer
    layers = (
        (c.layers - (c.frozen_layers or 0)) * len(c.stacks) * kept
        if is_training and not c.frozen
        else 0
    )
    if c.scan or c.remat or not layers:
        # The layer that is being differentiated has its values, and their gradients in float32.
        layers += 3 * whole_layer
    # Those over the vocabulary, whatever the objective.
    shapes = [e.outvars[0].aval.shape for e in operations if e.primitive.name == "dot_general"]
    logits = 8 * sum(math.prod(shape) for shape in shapes if shape[0] == c.vocab_size)
    parts = {"state": stored, "weights": weights, "gradients": gradients}
    parts["activations"] = rows_in_chunk * (length * layers + logits)
    return {name: round(value) for name, value in parts.items()}


def _operations(jaxpr: Any) -> Iterator[Any]:
    yield from jaxpr.eqns
    for inner in jax.extend.core.subjaxprs(jaxpr):
        yield from _operations(inner)
