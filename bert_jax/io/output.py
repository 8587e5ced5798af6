"""How a command writes its output, file or folder.

The output appears whole or not at all, never replaces what someone else wrote meanwhile, and never
blocks its own rerun. Until it is whole it has a hidden name, which a lock keeps to one process.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.runtime import process

Format = TypeVar("Format")

# In a folder that was there before: the files on their way in, and a list of their names.
_PARTIAL, _MOVING = ".partial", ".moving"


def format_of(name: str | None, formats: Mapping[str, Format], flag: str = "--output") -> Format:
    """By the name's extension. The one under "" is for a name with none, and standard output."""
    extension = os.path.splitext(name or "")[1][1:].lower()
    if extension not in formats:
        known = ", ".join(f".{each}" for each in formats if each)
        raise UserError(f"{flag} is {name}. Its name must end in one of: {known}.")
    return formats[extension]


@contextlib.contextmanager
def file(
    name: paths.PathLike | None, is_ours: Callable[[epath.Path], bool] = lambda path: False
) -> Iterator[Any]:
    """A binary stream to a new file, or without a name to standard output.

    It replaces only a file that `is_ours` takes for an earlier output of the same kind.
    """
    if not name:
        try:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        except BrokenPipeError:  # Such as `head` has read enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    path = paths.absolute(name)

    def is_taken() -> bool:
        return path.exists() and (path.is_dir() or not is_ours(path))

    if is_taken():
        raise UserError(f"{path} exists. Name another file, or delete it.")
    with _claimed(path, path.parent / f".{path.name}{_PARTIAL}") as partial:
        with open(partial, "wb") as stream:
            yield stream
        if is_taken():
            raise _came_second(path, partial)
        _move(partial, path)


@contextlib.contextmanager
def folder(
    name: paths.PathLike, last: str, is_in_the_way: Callable[[str], bool] = lambda name: True
) -> Iterator[epath.Path]:
    """A local folder to fill, whose files then become those of a new or an empty one.

    It may also have hidden files, and any whose name is not `is_in_the_way`. Such a folder, or one
    in a bucket, cannot appear in one move. There the file `last` shows that the rest has come.
    """
    path = paths.absolute(name)
    if path.exists() and not path.is_dir():
        raise UserError(f"{path} is a file. Name a folder.")

    def in_the_way() -> list[str]:
        names = [child.name for child in path.iterdir()] if path.is_dir() else []
        return sorted(x for x in names if not x.startswith(".") and is_in_the_way(x))

    hidden = path / _PARTIAL if path.is_dir() else path.parent / f".{path.name}{_PARTIAL}"
    with _claimed(path, hidden) as partial:
        _undo_moves(path)
        if names := in_the_way():
            raise UserError(f"{path} is not empty: it has {names[0]}. Name a new folder.")
        partial.mkdir()
        yield partial
        if in_the_way() or (path.exists() and not path.is_dir()):
            raise _came_second(path, partial)
        if path.exists() or paths.is_remote(path):
            _move_each(partial, path, last)
        else:
            partial.rename(path)


@contextlib.contextmanager
def _claimed(path: epath.Path, hidden: epath.Path) -> Iterator[epath.Path]:
    """Gives a free local name, which is `hidden` unless that is in a bucket."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(process.sigterm_as_exit())
        stack.enter_context(paths.writing(path))
        if paths.is_remote(path):
            hidden = epath.Path(stack.enter_context(tempfile.TemporaryDirectory())) / path.name
        else:
            hidden.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(paths.locked(hidden.parent / f"{hidden.name}.lock", path))
        _remove(hidden)  # A kill may have left it.
        stack.callback(_remove, hidden)
        yield hidden


def _came_second(path: epath.Path, partial: epath.Path) -> UserError:
    numbered = (path.parent / f"{path.stem}-{number}{path.suffix}" for number in range(2, 10**6))
    free = next(each for each in numbered if not each.exists())
    _move(partial, free)
    return UserError(
        f"Something else wrote {path} meanwhile, and that is left as it is. This command's output "
        f"is {free}."
    )


def _move_each(partial: epath.Path, path: epath.Path, last: str) -> None:
    names = sorted((child.name for child in partial.iterdir()), key=lambda name: name == last)
    path.mkdir(parents=True, exist_ok=True)
    paths.write_text(path / _MOVING, json.dumps(names))
    for name in names:
        _move(partial / name, path / name)
    (path / _MOVING).unlink()


def _undo_moves(path: epath.Path) -> None:
    if (path / _MOVING).exists():
        names = json.loads((path / _MOVING).read_text())
        for child in [child for child in path.iterdir() if child.name in names]:
            _remove(child)
        (path / _MOVING).unlink()


def _move(local: epath.Path, target: epath.Path) -> None:
    if not paths.is_remote(target):
        shutil.move(local, target)
    elif local.is_dir():
        target.mkdir(exist_ok=True)
        for child in local.iterdir():
            _move(child, target / child.name)
    else:
        local.copy(target, overwrite=True)


def _remove(path: epath.Path) -> None:
    if path.is_dir():
        path.rmtree()
    else:
        path.unlink(missing_ok=True)
