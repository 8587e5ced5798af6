"""One device's share of the gradient, which does not depend on the devices or on accumulation.

Everything here runs inside `shard_map`, on the device's own rows. A loss is a total over examples,
divided by their count in the whole batch, so the devices' gradients need only be added up.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from bert_jax.model.encoder import Batch, Params
from bert_jax.model.roles import merged
from bert_jax.runtime.devices import AXES
from bert_jax.training import chunks
from bert_jax.training.task import Metrics, Task

Values = dict[str, jax.Array]


def plain_gradient(
    task: Task, params: Params, batch: Batch, seeds: jax.Array
) -> tuple[Params, Metrics]:
    def loss(trained: Params) -> tuple[jax.Array, Metrics]:
        weights = merged(params, trained)
        metrics, features = task.apply(weights, batch, seeds)
        if task.batch_loss:
            metrics |= _batch_metrics(task, weights, *gather_rows((features, dict(batch))))
        return _loss(task, metrics, _counts(task, metrics)), metrics

    return jax.grad(loss, has_aux=True)(task.trained(params))


def _counts(task: Task, metrics: Metrics) -> Values:
    """What each loss is divided by: its count on all devices."""
    counts = {name: count for name, (_, count) in metrics.items() if name in task.losses}
    return jax.lax.psum(counts, AXES)


def _loss(task: Task, metrics: Metrics, counts: Values) -> jax.Array:
    terms = (task.losses[name] * metrics[name][0] / jnp.maximum(counts[name], 1) for name in counts)
    return sum(terms, jnp.zeros(()))


def accumulated_gradient(
    task: Task,
    params: Params,
    batch: Batch,
    seeds: jax.Array,
    chunk_count: int,
    feature_gradients: Values | None = None,
) -> tuple[Params, Metrics]:
    """The same, with the activations of one chunk of rows at a time.

    `feature_gradients` are those of a further loss at the outputs of `task.apply`.
    """
    # Only the counts are used, so XLA removes this forward pass.
    counts, trained = _counts(task, task.apply(params, batch, None)[0]), task.trained(params)

    def loss(trained: Params, rows: Batch, seeds: jax.Array, cotangents: Values) -> Any:
        metrics, features = task.apply(merged(params, trained), rows, seeds)
        further = sum(jnp.vdot(cotangents[name], features[name]) for name in cotangents)
        return _loss(task, metrics, counts) + further, metrics

    def add(total: Params, chunk: Any) -> tuple[Params, Metrics]:
        gradient, metrics = jax.grad(loss, has_aux=True)(trained, *chunk)
        return optax.tree.add(total, gradient), metrics

    in_chunks = chunks.split((batch, seeds, feature_gradients or {}), chunk_count)
    gradient, metrics = jax.lax.scan(add, optax.tree.zeros_like(trained, jnp.float32), in_chunks)
    return gradient, jax.tree.map(lambda each: each.sum(0), metrics)


def cached_gradient(
    task: Task, params: Params, batch: Batch, seeds: jax.Array, chunk_count: int
) -> tuple[Params, Metrics]:
    """For `Task.batch_loss` in chunks, by gradient caching (Gao et al. 2021).

    A first pass gives every row's features, and so the loss's gradient at them. A second, with
    the same dropout, takes that gradient to the weights.
    """
    in_chunks = chunks.split((batch, seeds), chunk_count)
    features = chunks.joined(jax.lax.map(lambda chunk: task.apply(params, *chunk)[1], in_chunks))
    features, whole_batch = gather_rows((features, dict(batch)))
    floats = {name: x for name, x in features.items() if jnp.issubdtype(x.dtype, jnp.floating)}

    def loss(trained: Params, floats: Values) -> tuple[jax.Array, Metrics]:
        metrics = _batch_metrics(task, merged(params, trained), features | floats, whole_batch)
        return _loss(task, metrics, _counts(task, metrics)), metrics

    # The loss may have weights of its own, such as a temperature.
    (direct, at_features), metrics = jax.grad(loss, (0, 1), True)(task.trained(params), floats)
    devices, device = jax.lax.axis_size(AXES), jax.lax.axis_index(AXES)
    at_own_rows = {
        name: devices * x.reshape(devices, -1, *x.shape[1:])[device]
        for name, x in at_features.items()
    }
    gradient, more = accumulated_gradient(task, params, batch, seeds, chunk_count, at_own_rows)
    return optax.tree.add(gradient, direct), more | metrics


def _batch_metrics(task: Task, params: Params, features: Values, whole_batch: Batch) -> Metrics:
    """Every device computes all of them, and so counts only its share."""
    assert task.batch_loss
    metrics, _ = task.batch_loss(params, features, whole_batch)
    return jax.tree.map(lambda x: x / jax.lax.axis_size(AXES), metrics)


def local_gradient(
    task: Task, params: Params, batch: Batch, seeds: jax.Array, chunk_count: int
) -> tuple[Params, Values]:
    """The gradient is still to be summed over the devices. The values are the whole batch's.

    They are each metric's mean, the weighted sum `loss`, and the number of `targets` behind it.
    """
    if chunk_count == 1:
        gradient, metrics = plain_gradient(task, params, batch, seeds)
    else:
        in_chunks = cached_gradient if task.batch_loss else accumulated_gradient
        gradient, metrics = in_chunks(task, params, batch, seeds, chunk_count)
    metrics = jax.lax.psum(metrics, AXES)
    means = {name: total / jnp.maximum(count, 1) for name, (total, count) in metrics.items()}
    loss = sum((weight * means[name] for name, weight in task.losses.items()), jnp.zeros(()))
    targets = jnp.max(jnp.array([metrics[name][1] for name in task.losses], jnp.float32))
    return gradient, means | {"loss": loss, "targets": targets}


def gather_rows(tree: Any) -> Any:
    """The rows of all devices, in the order of the batch."""
    return jax.lax.all_gather(tree, AXES, tiled=True)
