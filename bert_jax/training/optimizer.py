"""Any optax optimizer, with clipping before it, and weight decay and layer-wise rates after it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bert_jax.errors import UserError
from bert_jax.model.config import EncoderConfig
from bert_jax.model.encoder import Params
from bert_jax.model.roles import roles
from bert_jax.training import named_optimizers
from bert_jax.training.named_optimizers import OptimizerSettings
from bert_jax.training.schedule import Schedule

# From the schedule, as in `lambda schedule: optax.lion(schedule)`.
MakeOptimizer = Callable[[optax.Schedule], optax.GradientTransformation]
# Orbax refuses an empty tree, which is the state of plain SGD. A checkpoint then has this leaf.
NO_STATE = "step"


@dataclasses.dataclass(frozen=True)
class Optimizer:
    settings: OptimizerSettings
    schedule: Schedule
    encoder: EncoderConfig
    # In place of the optimizer that the settings name.
    custom: MakeOptimizer | None = None
    # The step at which its state began, from which an optax transformation counts.
    start: int = 0

    def init(self, params: Params) -> optax.OptState:
        return self._transformation(params, self.schedule.learning_rate)[0].init(params)

    def update(
        self, step: jax.Array, params: Params, state: optax.OptState, grads: Params, loss: jax.Array
    ) -> tuple[Params, optax.OptState]:
        """The trained weights and the optimizer's state after one update."""
        settings, rate = self.settings, self.schedule(step)
        if settings.clip_norm:
            scale = settings.clip_norm / jnp.maximum(optax.tree.norm(grads), settings.clip_norm)
            grads = optax.tree.scale(scale, grads)
        transformation, decays_itself = self._transformation(params, rate)
        updates, state = optax.with_extra_args_support(transformation).update(
            grads, state, params, value=loss
        )

        def applied(param: jax.Array, update: jax.Array, role: Any) -> jax.Array:
            if settings.weight_decay and role.is_matrix and not decays_itself:
                update -= rate * settings.weight_decay * param
            factor = settings.head_factor if role.in_head else settings.layer_decay**role.depth
            factor *= settings.embedding_factor if role.is_table else 1
            return (param + factor * update).astype(param.dtype)

        return jax.tree.map(applied, params, updates, roles(params, self.encoder)), state

    def _transformation(
        self, params: Params, rate: jax.Array | float
    ) -> tuple[optax.GradientTransformation, bool]:
        if self.custom:
            return self.custom(lambda count: self.schedule(count + self.start)), False
        return named_optimizers.make(self.settings, rate, roles(params, self.encoder))

    def check(self, params: Params) -> None:
        """Refuses one that needs more than gradients and the loss. Only shapes are read."""

        def once(params: Params) -> Any:
            return self.update(jnp.int32(0), params, self.init(params), params, jnp.zeros(()))

        # The others all take the same arguments, and tracing a large model takes seconds.
        if self.custom or self.settings.name not in named_optimizers.OURS:
            try:
                jax.eval_shape(once, params)
            except (TypeError, ValueError, AttributeError) as error:
                name = (
                    "The given optimizer" if self.custom else f"optimizer.name={self.settings.name}"
                )
                raise UserError(
                    f"{name} cannot make an update from gradients alone: {str(error)[:300]}\n"
                    "bert_jax.run(config, optimizer=lambda schedule: optax.lion(schedule)) shows "
                    "how to give one with arguments of your own."
                ) from error


def flat_state(state: optax.OptState) -> dict[str, Any]:
    """The leaves by path, as checkpoints hold them: optax changes its trees between versions."""
    leaves = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
    return {k: jax.random.key_data(v) if _is_key(v) else v for k, v in leaves.items()}


def state_from(stored: dict[str, Any], like: optax.OptState) -> optax.OptState | None:
    """The stored leaves in the tree of `like`, or None if they are those of another optimizer."""
    wanted = jax.eval_shape(flat_state, like)
    shapes = {name: leaf.shape for name, leaf in wanted.items()} or {NO_STATE: ()}
    if shapes != {name: np.shape(leaf) for name, leaf in (stored or {NO_STATE: 0}).items()}:
        return None

    def leaf(path: Any, shape: Any) -> Any:
        value = stored[_name(path)]
        return jax.random.wrap_key_data(value) if _is_key(shape) else value

    return jax.tree.map_with_path(leaf, like)


_name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")


def _is_key(leaf: Any) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
