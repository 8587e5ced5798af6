"""Paths that may be local or remote (`gs://`), and the small files kept under them."""

import contextlib
import datetime
import fnmatch
import glob
import json
import logging
import os
import pathlib
import re
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from bert_jax.errors import UserError

PathLike = str | os.PathLike[str]

# The last three are what Windows and Office keep in a folder, and do not show.
_HIDDEN = re.compile(r"\.|~\$|thumbs\.db$|desktop\.ini$", re.IGNORECASE)


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


def absolute(path: PathLike) -> epath.Path:
    """Makes a local path absolute and leaves a remote one as it is."""
    if is_remote(path):
        return epath.Path(path)
    return epath.Path(os.path.abspath(os.path.expanduser(path)))


def root() -> epath.Path:
    """The folder that holds the default `runs/` and `records/`."""
    return absolute(os.environ.get("BERT_JAX_ROOT") or ".")


def find_files(*patterns: PathLike) -> list[epath.Path]:
    """The files that files, folders, globs or comma-separated lists of these name, each once."""
    return list(dict.fromkeys(file for pattern in patterns for file in _expand(pattern)))


def _expand(pattern: PathLike) -> list[epath.Path]:
    path = absolute(pattern)
    if path.exists():
        matches = [path]
    elif "," in str(pattern):
        return find_files(*filter(None, map(str.strip, str(pattern).split(","))))
    else:
        fixed = next(parent for parent in path.parents if not glob.has_magic(str(parent)))
        matches = matching(fixed, str(path.relative_to(fixed)))
    if not (found := [file for match in matches for file in _walk(match)]):
        raise UserError(f"No file found at {path}. Check the path.")
    return found


def matching(folder: epath.Path, pattern: str) -> list[epath.Path]:
    """What a glob matches below a folder, in order. A name that exists is never a pattern.

    Use this in place of `epath.Path.glob`, which takes the folder's own path as part of the
    pattern, and has no `**`.
    """
    found = [folder]
    for part in pattern.split("/"):
        found = [match for parent in found for match in _matching_part(parent, part)]
    return sorted(found)


def _matching_part(folder: epath.Path, part: str) -> list[epath.Path]:
    if (folder / part).exists():
        return [folder / part]
    if not glob.has_magic(part) or not folder.is_dir():
        return []
    # As in a shell, a wildcard passes over hidden names and folders that may not be read.
    try:
        children = [c for c in folder.iterdir() if part[0] == "." or not _HIDDEN.match(c.name)]
    except PermissionError:
        return []
    if part == "**":
        subfolders = [child for child in children if child.is_dir() and not _leads_back(child)]
        return [folder, *(below for child in subfolders for below in _matching_part(child, part))]
    return [child for child in children if fnmatch.fnmatchcase(child.name, part)]


def _leads_back(folder: epath.Path) -> bool:
    """Whether it is a link to a folder that it is itself below, so that a walk would never end."""
    if is_remote(folder) or not os.path.islink(folder):
        return False
    local = pathlib.Path(folder)  # epath does not resolve links.
    return any(parent.resolve().is_relative_to(local.resolve()) for parent in local.parents)


def _walk(path: epath.Path) -> Iterator[epath.Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not _HIDDEN.match(child.name) and not _leads_back(child):
            yield from _walk(child)


def stamp(file: PathLike) -> str:
    """Differs once the file has changed."""
    if is_remote(file):
        return "{0.length} {0.mtime}".format(absolute(file).stat())
    return "{0.st_size} {0.st_mtime_ns}".format(os.stat(file))


@contextlib.contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Names the place and the remedy in the error of a failed write."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror or error}. Make room or mend the "
            "permissions, and run the command again."
        ) from None


@contextlib.contextmanager
def replacing(path: epath.Path, partial_name: str = "") -> Iterator[epath.Path]:
    """Gives a file to write, which then replaces `path` in one move.

    A kill therefore leaves the old contents or the new. By default that file is hidden.
    """
    partial = path.parent / (partial_name or f".{path.name}.partial")
    try:
        yield partial
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    partial.replace(path)


def write_bytes(path: epath.Path, content: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_text(path: epath.Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def keep_copy(file: epath.Path) -> None:
    """Copies a file that is about to be replaced to `previous/` beside it."""
    target = file.parent / "previous" / f"{datetime.datetime.now():%Y%m%d-%H%M%S.%f}-{file.name}"
    target.parent.mkdir(exist_ok=True)
    file.copy(target)
    logging.getLogger(__name__).info("The earlier %s is kept as %s", file.name, target)


def write_keeping_old(path: epath.Path, text: str) -> None:
    """As `write_text`, but it keeps a copy of other contents that were there."""
    if path.exists() and path.read_bytes() != text.encode(errors="backslashreplace"):
        keep_copy(path)
    write_text(path, text)


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def write_json(path: epath.Path, value: Any) -> None:
    write_text(path, as_json(value))


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy or download the folder again.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Restore or correct it.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Restore or correct it.")
    return value


def check_format(where: PathLike, found: object, supported: int) -> None:
    """Refuses stored data of a version that this release cannot read."""
    if found not in range(1, supported + 1):
        raise UserError(
            f"{where} has format version {found}, and this bert_jax reads up to {supported}. "
            "If a newer release wrote it, upgrade bert_jax."
        )


@contextlib.contextmanager
def exclusive(folder: epath.Path) -> Iterator[None]:
    """Makes the folder and keeps other writers out. A kill frees the lock. Buckets have none."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext() if is_remote(folder) else locked(folder / ".lock", folder):
        yield


@contextlib.contextmanager
def locked(lock_file: epath.Path, guarded: epath.Path) -> Iterator[None]:
    """The file is removed afterwards. A kill leaves it, and frees the lock."""
    busy = UserError(f"Another process is writing to {guarded}. Stop it, or name another place.")
    opened: list[int] = []
    lock = filelock.FileLock(str(lock_file), timeout=0, on_acquired=opened.append)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise busy from None
    try:
        if not os.fstat(opened[0]).st_nlink:  # Its last holder removed it just now.
            raise busy
        try:
            yield
        finally:
            lock_file.unlink(missing_ok=True)
    finally:
        lock.release()


def listed(names: str) -> list[epath.Path]:
    """The paths of a comma-separated list. A name that exists is never a list."""
    if "," not in names or absolute(names).exists():
        return [absolute(names)]
    return [absolute(name.strip()) for name in names.split(",") if name.strip()]
