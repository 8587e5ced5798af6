"""The training state, and the one jitted step that advances it on any mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec

from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.model.roles import merged, roles
from bert_jax.runtime import compiler, devices
from bert_jax.training import chunks
from bert_jax.training.gradients import local_gradient
from bert_jax.training.optimizer import Optimizer
from bert_jax.training.task import Task


class State(NamedTuple):
    """All that a resume needs: dropout and the data order are functions of seed and step."""

    step: Any
    params: Params
    optimizer: optax.OptState


TrainStep = Callable[[State, Batch], tuple[State, dict[str, jax.Array]]]


def make_train_step(
    task: Task, optimizer: Optimizer, mesh: Mesh, state: State, seed: int, accumulation: int
) -> TrainStep:
    """The step donates its state. `state` gives shapes only, and may be abstract."""
    gradients = make_gradients(task, mesh, state.params, seed, accumulation)
    shardings, encoder = devices.state_shardings(mesh, state), task.encoder

    def train_step(state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        grads, values = gradients(state, batch)
        trained, optimizer_state = optimizer.update(
            state.step, task.trained(state.params), state.optimizer, grads, values["loss"]
        )
        return State(state.step + 1, merged(state.params, trained), optimizer_state), values | {
            "gradient_norm": optax.tree.norm(grads),
            "learning_rate": optimizer.schedule(state.step),
            "examples": jnp.sum(batch["example_weights"] > 0),
            "tokens": jnp.sum(batch["segment_ids"] > 0),
            "flops": task.count_flops(batch),
        }

    return jax.jit(
        train_step,
        in_shardings=(shardings, devices.by_rows(mesh)),
        out_shardings=(shardings, devices.replicated(mesh)),
        donate_argnums=0,
        compiler_options=compiler.options(encoder.platform),
    )


def make_gradients(
    task: Task, mesh: Mesh, params: Params, seed: int, accumulation: int
) -> Callable[[State, Batch], tuple[Params, dict[str, jax.Array]]]:
    """A function from the state and a batch to the gradient and the losses.

    `params` gives shapes only. A batch must have `chunks.padded_rows`.
    """
    specs = jax.tree.map(lambda sharding: sharding.spec, devices.state_shardings(mesh, params))
    rows, encoder = devices.by_rows(mesh), task.encoder

    # Each device differentiates its own rows, and the gradients meet once, after accumulation.
    # Spelt out like this, nothing is left for the compiler to gather but weights.
    @jax.shard_map(
        mesh=mesh,
        in_specs=(specs, rows.spec, rows.spec),
        out_specs=(task.trained(specs), PartitionSpec()),
        check_vma=False,
    )
    def gradients(params: Params, batch: Batch, seeds: jax.Array) -> Any:
        params = jax.tree.map(_gathered, _in_compute_dtype(params, encoder), specs)
        count = chunks.count(len(seeds), accumulation)
        grads, values = local_gradient(task, params, batch, seeds, count)
        return jax.tree.map(_reduced, grads, task.trained(specs)), values

    def at_step(state: State, batch: Batch) -> Any:
        return gradients(state.params, batch, row_seeds(seed, state.step, len(batch["token_ids"])))

    return at_step


def _in_compute_dtype(params: Params, encoder: EncoderConfig) -> Params:
    """Rounds the encoder's kernels as its layers would, so that half as many bytes travel."""

    def rounded(leaf: jax.Array, role: Any) -> jax.Array:
        return leaf.astype(encoder.dtype) if role.is_encoder_kernel else leaf

    # The gradients of a shared layer add up over its uses, which needs float32.
    return (
        params if encoder.shared_layers else jax.tree.map(rounded, params, roles(params, encoder))
    )


def _gathered(leaf: jax.Array, spec: PartitionSpec) -> jax.Array:
    """A whole weight, from its shards on the devices that `mesh.fsdp` splits it over."""
    return jax.lax.all_gather(leaf, "fsdp", axis=len(spec) - 1, tiled=True) if spec else leaf


def _reduced(grad: jax.Array, spec: PartitionSpec) -> jax.Array:
    """The sum over all devices, split again as its weight is."""
    grad = grad.astype(jnp.float32)
    if jax.lax.axis_size(devices.AXES) == 1:  # A sum over one device would still copy.
        return grad
    if not spec:
        return jax.lax.psum(grad, devices.AXES)
    shard = jax.lax.psum_scatter(grad, "fsdp", scatter_dimension=len(spec) - 1, tiled=True)
    return jax.lax.psum(shard, "data")


def abstract_params(task: Task) -> Params:
    return jax.eval_shape(task.model.init, jax.random.key(0), task.sample)["params"]


def abstract_state(task: Task, optimizer: Optimizer) -> State:
    params = abstract_params(task)
    optimizer_state = jax.eval_shape(optimizer.init, task.trained(params))
    return State(jax.ShapeDtypeStruct((), np.int32), params, optimizer_state)


def initial_params(task: Task, given: Params, missing: list[str], seed: int, mesh: Mesh) -> Params:
    """Puts the given weights on the mesh, and draws what they lack of the `missing` parts."""

    def draw(key: jax.Array) -> Params:
        params = task.initialise(dict(task.model.init(key, task.sample)["params"]))
        return {name: params[name] for name in missing}

    params = merged(jax.jit(draw)(jax.random.key(seed)), given) if missing else given
    return devices.put_state(params, mesh)


def initial_state(task: Task, params: Params, optimizer: Optimizer, mesh: Mesh) -> State:
    """At the optimizer's first step. The parameters are on the mesh already."""
    trained = task.trained(params)
    shardings = devices.state_shardings(mesh, jax.eval_shape(optimizer.init, trained))
    step = devices.put(np.int32(optimizer.start), devices.replicated(mesh))
    return State(step, params, jax.jit(optimizer.init, out_shardings=shardings)(trained))
