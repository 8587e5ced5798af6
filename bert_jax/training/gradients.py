"""One device's share of the gradient, which does not depend on the devices or on accumulation.

Everything here runs inside `shard_map`, on the device's own rows.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from bert_jax.model.encoder import Batch, Params
from bert_jax.model.roles import trainable
from bert_jax.runtime.devices import AXES
from bert_jax.training.chunks import joined, split
from bert_jax.training.task import Metrics, Task

Values = dict[str, jax.Array]


def local_gradients(
    task: Task, params: Params, batch: Batch, seeds: jax.Array, chunks: int
) -> tuple[Params, Values]:
    """The gradient is still to be summed over the devices. The values are the whole batch's.

    They are each loss's mean, their weighted sum `loss`, and the number of `targets` behind it.
    """
    own, devices = trainable(params, task.encoder), jax.lax.axis_size(AXES)

    def counts_of(metrics: Metrics) -> Values:
        return {name: count for name, (_, count) in metrics.items() if name in task.losses}

    def weighted_means(metrics: Metrics, counts: Values) -> tuple[jax.Array, Values]:
        means = {name: metrics[name][0] / jnp.maximum(count, 1) for name, count in counts.items()}
        return sum((task.losses[name] * mean for name, mean in means.items()), jnp.zeros(())), means

    known = None
    if chunks > 1:  # Counts do not depend on the model, whose pass here is never compiled.
        known = jax.lax.psum(counts_of(task.apply(params, batch, None)[0]), AXES)

    def whole_loss(own: Params, features: Values, whole_batch: Batch) -> tuple[jax.Array, Any]:
        assert task.batch_loss
        metrics, _ = task.batch_loss(params | own, features, whole_batch)
        total, means = weighted_means(metrics, counts_of(metrics))
        return total, (means, counts_of(metrics))

    def loss(own: Params, chunk: Batch, seeds: jax.Array, slopes: Any) -> tuple[jax.Array, Any]:
        # Every chunk on every device divides by the whole batch's counts, so they add up to means.
        metrics, features = task.apply(params | own, chunk, seeds)
        counts = jax.lax.psum(counts_of(metrics), AXES) if known is None else known
        total, means = weighted_means(metrics, counts)
        whole: tuple[Values, Values] = {}, {}
        if task.batch_loss and chunks == 1:  # Every device has all of this loss.
            shared, whole = whole_loss(own, *gather_rows((features, dict(chunk))))
            total += shared / devices
        total += sum(jnp.vdot(slopes[k], features[k]) for k in slopes)
        return total, (means, counts, whole)

    def cached() -> tuple[Params, Values, Any]:
        """Gradient caching (Gao et al. 2021): a first pass gives the loss's slope at each feature.

        The second pass, with the same dropout, takes those slopes to the weights.
        """
        parts = split((batch, seeds), chunks)
        features = joined(jax.lax.map(lambda each: task.apply(params, *each)[1], parts))
        features, whole_batch = gather_rows((features, dict(batch)))
        smooth = {k: x for k, x in features.items() if jnp.issubdtype(x.dtype, jnp.floating)}
        (direct, slopes), whole = jax.grad(
            lambda own, smooth: whole_loss(own, features | smooth, whole_batch), (0, 1), True
        )(own, smooth)
        # Every device has all of the direct gradient, such as a temperature's.
        return optax.tree.scale(1 / devices, direct), jax.tree.map(_own_rows, slopes), whole

    gradient = jax.grad(loss, has_aux=True)
    if known is None:
        grads, (means, counts, (whole_means, whole_counts)) = gradient(own, batch, seeds, {})
    else:

        def add(sums: Any, chunk: Any) -> tuple[Any, None]:
            grads, (means, *_) = gradient(own, *chunk)
            return optax.tree.add(sums, (grads, means)), None

        grads, slopes, (whole_means, whole_counts) = (
            cached() if task.batch_loss else (optax.tree.zeros_like(own), {}, ({}, {}))
        )
        first = optax.tree.cast(grads, jnp.float32), dict.fromkeys(known, jnp.zeros(()))
        (grads, means), _ = jax.lax.scan(add, first, split((batch, seeds, slopes), chunks))
        counts = known

    means, counts = jax.lax.psum(means, AXES) | whole_means, counts | whole_counts
    total = sum(weight * means[name] for name, weight in task.losses.items())
    targets = jnp.max(jnp.array(list(counts.values()), jnp.float32))
    return grads, means | {"loss": total, "targets": targets}


def gather_rows(tree: Any) -> Any:
    """The rows of all devices, in the order of the batch."""
    return jax.lax.all_gather(tree, AXES, tiled=True)


def _own_rows(x: jax.Array) -> jax.Array:
    return x.reshape(jax.lax.axis_size(AXES), -1, *x.shape[1:])[jax.lax.axis_index(AXES)]
