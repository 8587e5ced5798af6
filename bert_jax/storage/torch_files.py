"""Reads the tensors that `torch.save` wrote, without torch, and without running its pickle.

Since torch 1.6 a file is a zip archive, of `data.pkl` and a member for each storage. Before that it
was five pickles in a row, and then the storages. A tensor is a view of a storage.
"""

import contextlib
import dataclasses
import io
import math
import zipfile
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import ml_dtypes
import numpy as np
from etils import epath

from bert_jax.errors import UserError
from bert_jax.storage import inert_pickle

# That of a model of a thousand tensors takes 150 kB.
MOST_PICKLE_BYTES = 2**20
# Tied tensors share their bytes, so all tensors together may be larger than the file.
MOST_EXPANSION = 32
_MOST_AXES = 8
_MAGIC = 0x1950A86A20F9469CFC6C
# By the name of the storage's class: safetensors' name for the type, and NumPy's type.
_TYPES = {
    "Double": ("F64", "<f8"),
    "Float": ("F32", "<f4"),
    "Half": ("F16", "<f2"),
    "BFloat16": ("BF16", ml_dtypes.bfloat16),
    "Long": ("I64", "<i8"),
    "Int": ("I32", "<i4"),
    "Short": ("I16", "<i2"),
    "Char": ("I8", "i1"),
    "Byte": ("U8", "u1"),
    "Bool": ("BOOL", "?"),
}


@dataclasses.dataclass(frozen=True)
class Storage:
    key: str
    kind: str
    dtype: np.dtype
    count: int

    @property
    def size(self) -> int:
        return self.count * self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Its offset and strides count the storage's elements."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def index(file: epath.Path) -> dict[str, Tensor]:
    with _opened(file) as (tensors, _):
        return tensors


def read(file: epath.Path, only: Collection[str] | None = None) -> dict[str, np.ndarray]:
    found, storages = {}, dict[Storage, np.ndarray]()
    with _opened(file) as (tensors, read_storage):
        for name, tensor in tensors.items():
            if only is not None and name not in only:
                continue
            if (storage := tensor.storage) not in storages:
                storages[storage] = np.frombuffer(
                    read_storage(storage), storage.dtype, storage.count
                )
            strides = [stride * storage.dtype.itemsize for stride in tensor.strides]
            start = storages[storage][tensor.offset :]
            found[name] = np.lib.stride_tricks.as_strided(
                start.view(f"u{start.itemsize}"), tensor.shape, strides, writeable=False
            ).view(storage.dtype)
    return found


_Contents = tuple[dict[str, Tensor], Callable[[Storage], bytes]]


@contextlib.contextmanager
def _opened(file: epath.Path) -> Iterator[_Contents]:
    """The tensors, all of which lie within the file, and a reader of a storage's bytes."""
    size = file.stat().length
    try:
        with file.open("rb") as stream:
            is_zip = stream.read(2) == b"PK"
            stream.seek(0)
            tensors, read_storage = _zip_form(stream) if is_zip else _older_form(stream, size)
            if sum(each.size for each in {x.storage for x in tensors.values()}) > size:
                raise ValueError("its storages are larger than the file")
            total = sum(math.prod(x.shape) * x.storage.dtype.itemsize for x in tensors.values())
            if total > MOST_EXPANSION * size:
                raise ValueError(f"its tensors are over {MOST_EXPANSION} times the file's size")
            yield tensors, read_storage
    except inert_pickle.Forbidden as error:
        raise UserError(
            f"{file} names {str(error)[:100]!r}, and bert_jax reads only plain tensors. Nothing "
            "of it was run. If you trust it, load it in torch, and save its state_dict() as "
            "safetensors."
        ) from None
    except (
        *(ValueError, TypeError, LookupError, EOFError, OverflowError),
        *(zipfile.BadZipFile, NotImplementedError, RuntimeError, OSError),
    ) as error:
        raise UserError(
            f"{file} is damaged, or is no file of torch's ({str(error)[:200]}). Copy or download "
            "it again."
        ) from None


def _zip_form(stream: IO[bytes]) -> _Contents:
    archive = zipfile.ZipFile(stream)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def content(name: str, most: int) -> bytes:
        if members[name].compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"{name} is compressed")
        if max(members[name].file_size, members[name].compress_size) > most:
            raise ValueError(f"{name} has over {most:,} bytes")
        return archive.read(members[name])

    if "byteorder" in members and content("byteorder", 8) != b"little":
        raise ValueError("it is big-endian")
    tensors = _tensors(io.BytesIO(content("data.pkl", MOST_PICKLE_BYTES)), {})
    for storage in (tensor.storage for tensor in tensors.values()):
        if members[f"data/{storage.key}"].file_size != storage.size:
            raise ValueError(f"the storage {storage.key} does not have {storage.size:,} bytes")
    return tensors, lambda storage: content(f"data/{storage.key}", storage.size)


def _older_form(stream: IO[bytes], size: int) -> _Contents:
    head, storages = io.BytesIO(stream.read(MOST_PICKLE_BYTES)), dict[str, Storage]()
    if head.getvalue()[:1] != b"\x80" or _load(head, {}) != _MAGIC:
        raise ValueError("it starts with other bytes")
    _version, system = _load(head, {}), _load(head, {})
    if system["little_endian"] is not True:
        raise ValueError("it is big-endian")
    tensors, keys = _tensors(head, storages), _load(head, {})
    starts, end = {}, head.tell()
    for key in keys:  # Each has its count in 8 bytes, and then its elements.
        starts[_text(key)] = end + 8
        end += 8 + storages[key].size
    if end > size or starts.keys() != storages.keys():
        raise ValueError("it ends before its last storage")

    def read_storage(storage: Storage) -> bytes:
        stream.seek(starts[storage.key] - 8)
        if int.from_bytes(stream.read(8), "little") != storage.count:
            raise ValueError(f"the storage {storage.key} does not have {storage.size:,} bytes")
        return stream.read(storage.size)

    return tensors, read_storage


def _tensors(pickled: IO[bytes], storages: dict[str, Storage]) -> dict[str, Tensor]:
    if not isinstance(found := _load(pickled, storages), dict):
        raise inert_pickle.Forbidden(f"a {type(found).__name__} in place of a state dict")
    for name, value in found.items():
        if not isinstance(value, Tensor):
            raise inert_pickle.Forbidden(f"{name}, of the type {type(value).__name__}")
    return found


def _load(pickled: IO[bytes], storages: dict[str, Storage]) -> Any:
    """`storages` gains those that it names."""
    classes = {f"torch.{name}Storage": both for name, both in _TYPES.items()}
    # Python 2 gave an OrderedDict its items as an argument. Each may be given once.
    room = MOST_PICKLE_BYTES

    def ordered_dict(pairs: Any = ()) -> dict[str, Any]:
        nonlocal room
        if (room := room - len(pairs)) < 0:
            raise ValueError("it has too many items")
        return inert_pickle.as_dict(pairs)

    def persistent(about: Any) -> Storage:
        word, name, key, _device, count, *view = about[:7]
        if word != "storage" or not isinstance(name, inert_pickle.Name) or any(view):
            raise ValueError("it refers to what is no whole storage")
        kind, dtype = classes[name.text]
        storage = Storage(_text(key), kind, np.dtype(dtype), *_counts((count,)))
        if storages.setdefault(key, storage) != storage:
            raise ValueError(f"the storage {key} has two sizes or types")
        return storage

    stand_ins: dict[str, Any] = dict.fromkeys(classes) | {
        "collections.OrderedDict": ordered_dict,
        "torch._utils._rebuild_tensor": _tensor,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    }
    return inert_pickle.load(pickled, stand_ins, persistent)


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    """The rest is whether it has a gradient, its hooks, and perhaps a bit that negates it."""
    if not isinstance(storage, Storage) or any(rest[2:]):
        raise ValueError("a tensor is no plain view of a storage")
    tensor = Tensor(storage, _counts((offset,))[0], _counts(shape), _counts(strides))
    last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    if math.prod(shape) and last >= storage.count:
        raise ValueError("a tensor reaches past the end of its storage")
    return tensor


def _counts(values: Any) -> tuple[int, ...]:
    is_short = isinstance(values, tuple) and len(values) <= _MOST_AXES
    if not (is_short and all(type(value) is int and 0 <= value < 2**48 for value in values)):
        raise ValueError("a size, an offset or a stride is no count")
    return tuple(values)


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a key is no text")
    return value
