"""From `optimizer.name` to an optax transformation."""

import dataclasses
import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bert_jax.errors import UserError

# These follow BERT's code, and differ from optax's of the same names.
OURS = ("adamw", "lamb")
# The settings that an optimizer may or may not have.
ARGUMENTS = ("beta1", "beta2", "epsilon", "momentum")
# optax's names for those.
_OPTAX_NAMES = ("b1", "b2", "eps", "momentum")
_MUON_NAMES = ("adam_b1", "adam_b2", "eps", "beta")

_UNSUITABLE = {
    "rprop": "it follows no schedule",
    "schedule_free_adamw": "it needs other weights for evaluation than for training",
    "schedule_free_sgd": "it needs other weights for evaluation than for training",
}


@dataclasses.dataclass(frozen=True)
class OptimizerSettings:
    """The keys under `optimizer` that are not the schedule's. None: the optimizer's own."""

    name: str
    bias_correction: bool
    beta1: float | None
    beta2: float | None
    epsilon: float | None
    momentum: float | None
    weight_decay: float | None
    clip_norm: float
    layer_decay: float
    head_factor: float = 1.0
    embedding_factor: float = 1.0


def make(
    settings: OptimizerSettings, rate: jax.Array | float, roles: Any
) -> tuple[optax.GradientTransformation, bool]:
    """The transformation for one update at this rate, and whether it includes weight decay."""
    matrices = jax.tree.map(lambda role: role.is_matrix, roles)
    if settings.name in OURS:
        return _as_in_bert(settings, rate, matrices), True
    constructor, accepted = _from_optax(settings.name)
    values = {name: getattr(settings, key) for key, name in _names(settings.name).items()}
    arguments: dict[Any, Any] = {name: x for name, x in values.items() if x is not None}
    if "betas" in accepted:  # A few take both as a pair.
        both = (settings.beta1, 0.9), (settings.beta2, 0.999)
        arguments["betas"] = tuple(usual if beta is None else beta for beta, usual in both)
    if settings.name == "muon":  # optax would also orthogonalise the embeddings and the heads.
        hidden = optax.contrib.MuonDimensionNumbers()
        arguments["muon_weight_dimension_numbers"] = lambda params: jax.tree.map(
            lambda role: hidden if role.in_layer and role.is_matrix else None, roles
        )
        # With this, its updates have the size of Adam's, so that one rate suits both.
        return constructor(rate, consistent_rms=0.2, **arguments), False
    # Some, such as LARS, need the decay inside. Without a mask, they would decay biases too.
    mask = next((name for name in ("mask", "weight_decay_mask") if name in accepted), None)
    decays_itself = mask is not None and "weight_decay" in accepted
    if decays_itself:
        arguments[mask] = matrices
    if settings.weight_decay is not None and "weight_decay" in accepted:
        arguments["weight_decay"] = settings.weight_decay if decays_itself else 0.0
    return constructor(learning_rate=rate, **arguments), decays_itself


def check(settings: OptimizerSettings, given: Collection[str], custom: bool) -> None:
    """Refuses a name that is no optimizer, and a setting that the optimizer would not follow.

    `given` has the names of the settings that the user set.
    """
    if custom:
        followed, name = set[str](), "an optimizer that is given to bert_jax.run"
    elif settings.name in OURS:
        followed, name = {"beta1", "beta2", "epsilon"}, f"optimizer.name={settings.name}"
    else:
        followed, name = set(_names(settings.name)), f"optimizer.name={settings.name}"
    idle = [key for key in ARGUMENTS if key in given and key not in followed]
    if custom and "name" in given and settings.name != "adamw":
        idle.append("name")
    # Only ours can leave the correction out. One without Adam's denominator has none anyway.
    has_correction = custom or (settings.name not in OURS and "epsilon" in followed)
    if has_correction and not settings.bias_correction:
        idle.append("bias_correction")
    if idle:
        remedy = "Set it to true" if idle[0] == "bias_correction" else "Leave it unset"
        raise UserError(
            f"optimizer.{idle[0]} is {getattr(settings, idle[0])}, and {name} has no such setting. "
            f"{remedy}."
        )


def _from_optax(name: str) -> tuple[Callable[..., Any], Collection[str]]:
    """Its constructor, and the names of that one's arguments."""
    if name in _UNSUITABLE:
        raise UserError(f"optimizer.name is {name}, which cannot be used: {_UNSUITABLE[name]}.")
    constructor: Any = getattr(optax, name, None) or getattr(optax.contrib, name, None)
    accepted = inspect.signature(constructor).parameters if inspect.isfunction(constructor) else ()
    if "learning_rate" not in accepted or name.startswith("scale_by"):
        raise UserError(
            f"optimizer.name is {name!r}. It must be an optimizer of optax or optax.contrib, such "
            "as adamw, lamb, adafactor, lion, muon or sgd."
        )
    return constructor, accepted


def _names(optimizer: str) -> dict[str, str]:
    """The optimizer's argument for each of our keys that it has one for."""
    accepted = _from_optax(optimizer)[1]
    pairs = zip(ARGUMENTS, _MUON_NAMES if optimizer == "muon" else _OPTAX_NAMES, strict=True)
    names = {key: name for key, name in pairs if name in accepted}
    if "betas" in accepted:
        names |= dict.fromkeys(("beta1", "beta2"), "betas")
    if "beta2" not in names:  # There, as in Adafactor, `eps` means something else.
        names.pop("epsilon", None)
    return names


def _as_in_bert(
    settings: OptimizerSettings, rate: jax.Array | float, matrices: Any
) -> optax.GradientTransformation:
    """Its state is Adam's alone. Biases and LayerNorm get neither decay nor LAMB's scaling."""
    assert settings.beta1 is not None and settings.beta2 is not None and settings.epsilon
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.epsilon)
    stateless = optax.chain(
        optax.add_decayed_weights(settings.weight_decay or 0.0, matrices),
        optax.masked(optax.scale_by_trust_ratio(), matrices)
        if settings.name == "lamb"
        else optax.identity(),
        optax.scale(-rate),
    )

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        # After endless steps the correction is 1, which is how it is left out.
        count = state.count if settings.bias_correction else jnp.int32(2**31 - 1)
        updates, after = adam.update(grads, state._replace(count=count))
        updates, _ = stateless.update(updates, stateless.init(params), params)
        return updates, after._replace(count=state.count + 1)

    return optax.GradientTransformation(adam.init, update)
