"""Reads safetensors files, on a disk or in a bucket."""

import contextlib
import json
import tempfile
from collections.abc import Collection

import numpy as np
import safetensors
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError

_FLOATS = ("F64", "F32", "F16", "BF16")
_MOST_HEADER_BYTES = 10**8  # The format's own.


def tensor_names(file: epath.Path) -> list[str]:
    """From the header alone. It refuses weights that are quantized."""
    try:
        with file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size if size <= _MOST_HEADER_BYTES else 0))
        kinds = {name: about["dtype"] for name, about in header.items() if name != "__metadata__"}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(file, error) from None
    for name, kind in kinds.items():
        if kind not in _FLOATS and not name.endswith("_ids"):
            raise UserError(f"{file} has {name} as {kind}. Name a model that is not quantized.")
    return list(kinds)


def read_tensors(file: epath.Path, only: Collection[str] | None = None) -> dict[str, np.ndarray]:
    with contextlib.ExitStack() as stack:
        local = file
        if paths.is_remote(file):  # From bytes, it would not read bfloat16.
            local = file.copy(f"{stack.enter_context(tempfile.TemporaryDirectory())}/{file.name}")
        try:
            # A mapped file would be resident beside the arrays that are copied from it.
            opened = stack.enter_context(safetensors.safe_open(local, "np", backend="pread"))
            names = opened.keys()
            return {name: opened.get_tensor(name) for name in names if only is None or name in only}
        except safetensors.SafetensorError as error:
            raise _damaged(file, error) from None


def _damaged(file: epath.Path, error: Exception) -> UserError:
    return UserError(f"{file} is damaged ({error}). Copy or download it again.")
