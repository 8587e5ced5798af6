"""The training state, and the one jitted step that advances it on any mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, PartitionSpec
from ml_collections import ConfigDict

from bert_jax.model.config import EncoderConfig
from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.training import devices, optimizer
from bert_jax.training.task import Metrics, Task


class State(NamedTuple):
    """All that a resume needs: dropout and the data order are functions of seed and step."""

    step: jax.Array
    params: Params
    moments: optimizer.Moments


TrainStep = Callable[[State, Batch], tuple[State, dict[str, jax.Array]]]


def abstract_params(task: Task) -> Params:
    return jax.eval_shape(task.model.init, jax.random.key(0), task.sample)["params"]


def initial_params(task: Task, given: Params, missing: list[str], seed: int, mesh: Mesh) -> Params:
    """Puts the given parts on the mesh, and draws the missing ones."""

    def draw(key: jax.Array) -> Params:
        params = task.initialise(dict(task.model.init(key, task.sample)["params"]))
        return {name: params[name] for name in missing}

    params = given | (jax.jit(draw)(jax.random.key(seed)) if missing else {})
    return devices.put(params, devices.state_shardings(mesh, params))


def initial_state(params: Params, mesh: Mesh) -> State:
    shardings = devices.state_shardings(mesh, jax.eval_shape(optimizer.init_moments, params))
    moments = jax.jit(optimizer.init_moments, out_shardings=shardings)(params)
    return State(devices.put(np.int32(0), devices.replicated(mesh)), params, moments)


def make_train_step(task: Task, config: ConfigDict, mesh: Mesh, state: State) -> TrainStep:
    """The step donates its state. `state` gives shapes only, and may be abstract.

    A batch's rows must divide by the number of devices times `train.accumulation`.
    """
    shardings = devices.state_shardings(mesh, state)
    specs = jax.tree.map(lambda sharding: sharding.spec, shardings.params)
    rows, encoder = devices.by_rows(mesh), task.encoder

    # Each device differentiates its own rows, and the gradients meet once, after accumulation.
    # Spelt out like this, nothing is left for the compiler to gather but weights.
    @jax.shard_map(
        mesh=mesh,
        in_specs=(specs, rows.spec, rows.spec),
        out_specs=(optimizer.trained(specs), PartitionSpec()),
        check_vma=False,
    )
    def gradients(params: Params, batch: Batch, seeds: jax.Array) -> Any:
        params = jax.tree.map(_gathered, _for_products(params, encoder), specs)
        grads, losses = _local_gradients(task, params, batch, seeds, config.train.accumulation)
        return jax.tree.map(_reduced, grads, optimizer.trained(specs)), jax.lax.psum(
            losses, devices.AXES
        )

    def train_step(state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        seeds = row_seeds(config.seed, state.step, len(batch["token_ids"]))
        grads, losses = gradients(state.params, batch, seeds)
        rate = optimizer.learning_rate(config.optimizer, task.steps, state.step, task.phase_ends)
        params, moments = optimizer.update(
            config, rate, state.step, optimizer.trained(state.params), state.moments, grads
        )
        return State(state.step + 1, state.params | params, moments), losses | {
            "gradient_norm": optax.tree.norm(grads),
            "learning_rate": rate,
            "examples": jnp.sum(batch["example_weights"] > 0),
            "tokens": jnp.sum(batch["segment_ids"] > 0),
            "flops": task.count_flops(batch),
        }

    return jax.jit(
        train_step,
        in_shardings=(shardings, rows),
        out_shardings=(shardings, devices.replicated(mesh)),
        donate_argnums=0,
    )


def _for_products(params: Params, encoder: EncoderConfig) -> Params:
    """Rounds the encoder's kernels as its layers would, so that half as many bytes travel."""

    def rounded(path: Any, leaf: jax.Array) -> jax.Array:
        is_kernel = (path[0].key, path[-1].key) == ("encoder", "kernel")
        return leaf.astype(encoder.dtype) if is_kernel else leaf

    # The gradients of a shared layer add up over its uses, which needs float32.
    return params if encoder.shared_layers else jax.tree.map_with_path(rounded, params)


def _gathered(leaf: jax.Array, spec: PartitionSpec) -> jax.Array:
    return jax.lax.all_gather(leaf, "fsdp", axis=len(spec) - 1, tiled=True) if spec else leaf


def _reduced(grad: jax.Array, spec: PartitionSpec) -> jax.Array:
    grad = grad.astype(jnp.float32)
    if jax.lax.axis_size(devices.AXES) == 1:  # A sum over one device would still copy.
        return grad
    if not spec:
        return jax.lax.psum(grad, devices.AXES)
    own = jax.lax.psum_scatter(grad, "fsdp", scatter_dimension=len(spec) - 1, tiled=True)
    return jax.lax.psum(own, "data")


def _local_gradients(
    task: Task, params: Params, batch: Batch, seeds: jax.Array, parts: int
) -> tuple[Params, dict[str, jax.Array]]:
    """Every part on every device divides by the whole batch's counts, so they add up to means."""

    def whole_counts(metrics: Metrics) -> dict[str, jax.Array]:
        return jax.lax.psum({name: metrics[name][1] for name in task.losses}, devices.AXES)

    # Counts do not depend on the model, whose pass here is dropped before it is compiled.
    known = whole_counts(task.apply(params, batch, None)[0]) if parts > 1 else None

    def loss(own: Params, part: Batch, seeds: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        metrics, _ = task.apply(params | own, part, seeds)
        counts = known or whole_counts(metrics)
        means = {name: metrics[name][0] / jnp.maximum(counts[name], 1) for name in task.losses}
        total = jnp.asarray(sum(task.losses[name] * mean for name, mean in means.items()))
        return total, means | {"loss": total}

    gradient, own = jax.grad(loss, has_aux=True), optimizer.trained(params)
    if parts == 1:
        return gradient(own, batch, seeds)

    def add(sums: Any, part: Any) -> tuple[Any, None]:
        return optax.tree.add(sums, gradient(own, *part)), None

    losses = {name: jnp.zeros(()) for name in {*task.losses, "loss"}}
    split = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), (batch, seeds))
    return jax.lax.scan(add, (optax.tree.zeros_like(own, jnp.float32), losses), split)[0]
