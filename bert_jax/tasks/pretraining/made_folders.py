"""The folders that a run makes of raw text under its `records/`: one for each purpose."""

import dataclasses
import functools
import hashlib
import os
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.corpus.inputs import Unit, find_units
from bert_jax.data.manifest import MANIFEST_FILE, Records, read_manifest
from bert_jax.errors import UserError
from bert_jax.storage import checkpoints
from bert_jax.storage.locations import split_step
from bert_jax.storage.workdir import CHECKPOINTS, Description, read_description
from bert_jax.text.tokenizer import Tokenizer

_NOTE_FILE = ".made_of.json"


def stored_records(config: ConfigDict, workdir: epath.Path, tokenizer: Tokenizer) -> Records | None:
    """Those that the run began with, or the run that it branches from, if their text is the same.

    So a branch makes no second copy, and a run goes on although `prepare` has changed.
    """
    texts = {"data.train": config.data.train or config.data.dir, "data.dev": config.data.dev}
    own = read_description(workdir) if checkpoints.saved_steps(workdir / CHECKPOINTS) else None
    places, parent = [workdir], config.resume_from or _parent(own)
    while parent and (place := paths.absolute(split_step(parent)[0])) not in places:
        places.append(place)
        earlier = read_description(place)
        own, parent = own or earlier, _parent(earlier)
    folders = [
        x.parent for at in places for x in paths.matching(at / "records", f"*/{MANIFEST_FILE}")
    ]
    if not own:
        return None

    def is_of(folder: epath.Path, purpose: str) -> bool:
        if (folder / _NOTE_FILE).exists():
            note = paths.read_json(folder / _NOTE_FILE)
            text = _digest(tuple(find_units([texts[purpose]])))
            return (note["purpose"], note["text"]) == (purpose, text)
        # An earlier release left no note of the text, so that is known only by its name.
        before = own.config["data"]
        named = before["dev"] if purpose == "data.dev" else before["train"] or before["dir"]
        return os.path.basename(named) == os.path.basename(texts[purpose])

    train, dev = (
        [read_manifest(x, tokenizer) for x in folders if is_of(x, purpose)] if text else []
        for purpose, text in texts.items()
    )
    if texts["data.dev"]:
        train = [dataclasses.replace(x, dev=other.train) for x in train for other in dev]
    return next((x for x in train if x.fingerprint == own.data_fingerprint), None)


def _parent(run: Description | None) -> str:
    return run.config.get("resume_from", "") if run else ""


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
        if not unit.stamp:  # One of TFDS or of the Hub, whose name says which.
            digest.update(unit.name.encode())
            continue
        with paths.absolute(unit.name).open("rb") as stream:
            while block := stream.read(2**24):
                digest.update(block)
        digest.update(b"\0")
    return digest.hexdigest()
