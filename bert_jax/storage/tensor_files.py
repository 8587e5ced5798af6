"""Reads a model's files of weights, safetensors or torch's, on a disk or in a bucket."""

import contextlib
import json
import tempfile
from collections.abc import Collection

import numpy as np
import safetensors
from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.storage import torch_files
from bert_jax.storage.locations import TORCH_FILE, WEIGHTS_FILE

_FLOATS = ("F64", "F32", "F16", "BF16")
_POINTER = b"version https://git-lfs"
_MOST_HEADER_BYTES = 10**8  # The format's own.


def weight_files(name: object, folder: epath.Path) -> list[epath.Path]:
    """One file, or the shards that an index lists. As in transformers, safetensors come first."""
    for whole in WEIGHTS_FILE, TORCH_FILE:
        if (folder / whole).exists():
            return [folder / whole]
        if (index := folder / f"{whole}.index.json").exists():
            shards = sorted(set(paths.read_json(index).get("weight_map", {}).values()))
            for shard in shards:
                if "/" in shard or not (folder / shard).exists():
                    raise UserError(
                        f"{index} lists {shard}, which is not beside it. Copy the model again."
                    )
            return [folder / shard for shard in shards]
    raise UserError(
        f"{name} has no {WEIGHTS_FILE} or {TORCH_FILE}. Load the model in transformers, and write "
        "it again with save_pretrained."
    )


def tensor_names(file: epath.Path) -> list[str]:
    """Without reading the tensors. It refuses weights that are quantized."""
    with file.open("rb") as stream:
        if stream.read(len(_POINTER)) == _POINTER:
            raise UserError(f"{file} only points to its contents. Fetch them with git lfs pull.")
    if file.suffix == ".bin":
        kinds = {name: tensor.storage.kind for name, tensor in torch_files.index(file).items()}
    else:
        kinds = _safetensors_kinds(file)
    for name, kind in kinds.items():
        if kind not in _FLOATS and not name.endswith("_ids"):
            raise UserError(f"{file} has {name} as {kind}. Name a model that is not quantized.")
    return list(kinds)


def _safetensors_kinds(file: epath.Path) -> dict[str, str]:
    try:
        with file.open("rb") as stream:
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size if size <= _MOST_HEADER_BYTES else 0))
        return {name: about["dtype"] for name, about in header.items() if name != "__metadata__"}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(file, error) from None


def read_tensors(file: epath.Path, only: Collection[str] | None = None) -> dict[str, np.ndarray]:
    if file.suffix == ".bin":
        return torch_files.read(file, only)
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
