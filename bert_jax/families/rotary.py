"""Reads and writes the rotary positions of a `config.json`, for the families that have them."""

from bert_jax.families.family import Json
from bert_jax.model.config import LayerKind


def respelt(theirs: Json, usual_theta: float) -> Json:
    """With `rope_parameters` in place of the older keys, for a model whose layers are all alike."""
    given = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    rope = {"rope_theta": theirs.get("rope_theta", usual_theta), **given}
    if theirs.get("partial_rotary_factor") not in (None, 1):
        raise ValueError("partial_rotary_factor turns part of a head, and bert_jax all of it")
    rest = {key: theirs[key] for key in theirs.keys() - {"rope_theta", "rope_scaling"}}
    return rest | {"rope_parameters": rope}


def read(rope: Json, trained_length: int) -> Json:
    """The fields of `LayerKind`."""
    kind = rope.get("rope_type", rope.get("type", "default"))
    others = rope.keys() - {"rope_type", "type", "rope_theta", "factor"}
    if others or kind not in ("default", "linear", "dynamic"):
        raise ValueError(
            f"rope_parameters has {rope}, and bert_jax has default, linear and dynamic"
        )
    fields = {"positions": "rotary", "rope_theta": float(rope["rope_theta"])}
    if kind == "dynamic":
        return fields | {"rope_growth": float(rope["factor"]), "rope_length": trained_length}
    return fields | {"rope_scale": float(rope["factor"]) if kind == "linear" else 1.0}


def write(kind: LayerKind) -> Json:
    if kind.rope_growth:
        return {"rope_type": "dynamic", "rope_theta": kind.rope_theta, "factor": kind.rope_growth}
    if kind.rope_scale != 1:
        return {"rope_type": "linear", "rope_theta": kind.rope_theta, "factor": kind.rope_scale}
    return {"rope_type": "default", "rope_theta": kind.rope_theta}
