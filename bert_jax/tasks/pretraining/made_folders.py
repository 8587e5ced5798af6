"""The folders that a run makes of raw text under its `records/`: one for each purpose."""

import functools
import hashlib
from collections.abc import Sequence

from etils import epath

from bert_jax import paths
from bert_jax.corpus.inputs import Unit
from bert_jax.errors import UserError
from bert_jax.storage import checkpoints
from bert_jax.storage.workdir import CHECKPOINTS

_NOTE_FILE = ".made_of.json"


def folder_for(
    workdir: epath.Path,
    name: str,
    purpose: str,
    units: Sequence[Unit],
    settings: object,
    make: bool = True,
) -> epath.Path:
    """The folder `name`, which follows the files' names and dates, or one of the same contents.

    With `make`, a new one takes the place of any that was made for this purpose before.
    """
    if (folder := workdir / "records" / name).exists():
        return folder
    note = {"purpose": purpose, "text": _digest(tuple(units))}
    note["settings"] = hashlib.sha256(repr(settings).encode()).hexdigest()
    files = paths.matching(workdir / "records", f"*/{_NOTE_FILE}")
    earlier = {file.parent: paths.read_json(file) for file in files}
    earlier = {place: each for place, each in earlier.items() if each["purpose"] == purpose}
    for place in (place for place, each in earlier.items() if each == note):
        return place
    if not make:
        return folder
    if not checkpoints.saved_steps(workdir / CHECKPOINTS):
        for place in earlier:
            place.rmtree()
    elif earlier and all(each["text"] != note["text"] for each in earlier.values()):
        raise UserError(
            f"{workdir} holds a different run: the data has other contents ({purpose}). Undo the "
            "change to continue that run, or name another --workdir."
        )
    folder.mkdir(parents=True, exist_ok=True)
    paths.write_json(folder / _NOTE_FILE, note)
    return folder


@functools.cache
def _digest(units: tuple[Unit, ...]) -> str:
    digest = hashlib.sha256()
    for unit in units:
        if not unit.stamp:  # A data set of TFDS.
            digest.update(unit.name.encode())
            continue
        with paths.absolute(unit.name).open("rb") as stream:
            while block := stream.read(2**24):
                digest.update(block)
        digest.update(b"\0")
    return digest.hexdigest()
