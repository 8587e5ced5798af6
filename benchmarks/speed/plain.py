"""Our side with one tuned operation in its plain form. The arguments are NAME and ours.py's."""

import os
import pathlib
import runpy
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp

from bert_jax.model import long_attention, tuning
from bert_jax.runtime import compiler

_NO_BARRIER = types.SimpleNamespace(**vars(jax.lax) | {"optimization_barrier": lambda x: x})
# For each name, what to replace and by what.
PLAIN = {
    "flat": (tuning, "flat_matmul", None),
    "few-rows": (tuning, "_FEW_ROWS", 0),
    "narrow-gradient": (tuning, "_narrow_matmul", tuning._narrow_matmul.fun),
    "narrow-bias": (tuning, "NarrowDense", nn.Dense),
    "one-row-norm": (tuning, "LayerNorm", nn.LayerNorm),
    "length-last": (tuning, "length_last", lambda _, x: jnp.moveaxis(x, -3, -1)),
    "mask": (tuning, "masked", lambda _, x, mask: jnp.where(mask, x, tuning._MASKED)),
    "long-barrier": (
        long_attention,
        "jax",
        types.SimpleNamespace(**vars(jax) | {"lax": _NO_BARRIER}),
    ),
    "scheduler": (compiler, "_ON_CPU", {}),
}

if (name := sys.argv.pop(1)) == "vector-width":
    os.environ["XLA_FLAGS"] = "--xla_cpu_prefer_vector_width=256"
else:
    setattr(*PLAIN[name])
runpy.run_path(str(pathlib.Path(__file__).with_name("ours.py")), run_name="__main__")
