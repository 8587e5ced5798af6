"""The training state, and the one jitted step that advances it on any mesh."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bert_jax.model.dropout import row_seeds
from bert_jax.model.encoder import Batch, Params
from bert_jax.training import devices, optimizer
from bert_jax.training.task import Task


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
    return jax.device_put(params, devices.state_shardings(mesh, params))


def initial_state(params: Params, mesh: Mesh) -> State:
    shardings = devices.state_shardings(mesh, jax.eval_shape(optimizer.init_moments, params))
    moments = jax.jit(optimizer.init_moments, out_shardings=shardings)(params)
    return State(jax.device_put(np.int32(0), devices.replicated(mesh)), params, moments)


def make_train_step(task: Task, config: ConfigDict, mesh: Mesh, state: State) -> TrainStep:
    """The step donates its state. `state` gives shapes only, and may be abstract.

    A batch's rows must divide by the number of devices times `train.accumulation`.
    """
    shardings = devices.state_shardings(mesh, state)

    def train_step(state: State, batch: Batch) -> tuple[State, dict[str, jax.Array]]:
        seeds = row_seeds(config.seed, state.step, len(batch["token_ids"]))
        seeds = jax.lax.with_sharding_constraint(seeds, devices.by_rows(mesh))
        # Under FSDP, this has the compiler gather weights and never activations.
        params = jax.lax.with_sharding_constraint(state.params, devices.replicated(mesh))
        grads, losses = _gradients(task, params, batch, seeds, config.train.accumulation)
        grads = jax.lax.with_sharding_constraint(grads, shardings.params)

        rate = optimizer.learning_rate(config.optimizer, task.steps, state.step)
        params, moments = optimizer.update(
            config, rate, state.step, state.params, state.moments, grads
        )
        return State(state.step + 1, params, moments), losses | {
            "gradient_norm": optax.tree.norm(grads),
            "learning_rate": rate,
            "examples": jnp.sum(batch["example_weights"] > 0),
            "tokens": jnp.sum(batch["segment_ids"] > 0),
        }

    return jax.jit(
        train_step,
        in_shardings=(shardings, devices.by_rows(mesh)),
        out_shardings=(shardings, devices.replicated(mesh)),
        donate_argnums=0,
    )


def _gradients(
    task: Task, params: Params, batch: Batch, seeds: jax.Array, parts: int
) -> tuple[Params, dict[str, jax.Array]]:
    # Every part divides by the whole batch's counts, so that the parts add up to its means.
    # Counts do not depend on the model, whose pass here is dropped before it is compiled.
    whole = task.apply(params, batch, None)[0] if parts > 1 else None

    def loss(params: Params, part: Batch, seeds: jax.Array) -> tuple[jax.Array, dict[str, Any]]:
        metrics, _ = task.apply(params, part, seeds)
        means = {k: metrics[k][0] / jnp.maximum((whole or metrics)[k][1], 1) for k in task.losses}
        total = jnp.asarray(sum(task.losses[name] * mean for name, mean in means.items()))
        return total, means | {"loss": total}

    gradient = jax.grad(loss, has_aux=True)
    if parts == 1:
        return gradient(params, batch, seeds)

    def split(x: jax.Array) -> jax.Array:
        # A part takes every n-th row, so that no row leaves its device.
        return x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1)

    def add(sums: Any, part: Any) -> tuple[Any, None]:
        return optax.tree.add(sums, gradient(params, *part)), None

    zeros = optax.tree.zeros_like(params), {k: jnp.zeros(()) for k in {*task.losses, "loss"}}
    return jax.lax.scan(add, zeros, jax.tree.map(split, (batch, seeds)))[0]
