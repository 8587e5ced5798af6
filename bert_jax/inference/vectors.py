"""A corpus's vectors: in memory, or in a folder that says which model and texts they are of."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Sequence

import jax
import numpy as np
import tqdm

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.inference import hidden_states
from bert_jax.inference.engine import Engine
from bert_jax.inference.weights import plain

FORMAT_VERSION = 1
VECTORS_FILE, ABOUT_FILE = "vectors.npy", "vectors.json"

_TEXTS_AT_ONCE = 4096

_log = logging.getLogger(__name__)


def document_vectors(
    engine: Engine, texts: Sequence[str], saved: paths.PathLike | None, max_length: int | None
) -> np.ndarray:
    """Those in the folder `saved` are mapped, not read. A new folder gets them first."""
    shape = len(texts), hidden_states.embed(engine, []).shape[1]

    def fill(vectors: np.ndarray) -> np.ndarray:
        with tqdm.tqdm(total=len(texts), unit=" documents", leave=False, disable=None) as bar:
            for at in range(0, len(texts), size := _TEXTS_AT_ONCE * engine.shapes.scale):
                some = texts[at : at + size]
                vectors[at : at + len(some)] = hidden_states.embed(
                    engine, some, None, max_length, "document"
                )
                bar.update(len(some))
        return vectors

    if not (saved and texts):
        return fill(np.empty(shape, np.float32))
    if paths.is_remote(folder := paths.absolute(saved)):
        raise UserError(
            f"{folder} is remote, and vectors are mapped from a disk. Name a local folder."
        )
    about = description(engine, texts, max_length)
    file, about_file = folder / VECTORS_FILE, folder / ABOUT_FILE
    if not about_file.exists():
        with paths.exclusive(folder), paths.writing(folder):
            if any(not each.name.startswith(".") for each in folder.iterdir()):
                raise UserError(
                    f"{folder} has other files, and no {ABOUT_FILE}. Name a new folder."
                )
            with paths.replacing(file) as partial:
                vectors = np.lib.format.open_memmap(str(partial), "w+", np.float32, shape)
                fill(vectors)
                vectors.flush()
            paths.write_json(about_file, about)
        _log.info(f"Saved {len(texts):,} vectors in {folder}")
    stored = {"dtype": "float32"} | paths.read_json(about_file)
    paths.check_format(about_file, stored.get("format_version"), FORMAT_VERSION)
    causes = {
        "dtype": f"computed in {stored['dtype']}",
        "weights": f"saved by another model, {stored.get('model')}",
        "settings": "saved with another pooling, prompt or length",
        "documents": "of other documents, or of the same in another order",
    }
    for key, cause in causes.items():
        if stored.get(key) != about[key]:
            raise UserError(f"The vectors in {folder} are {cause}. Name a new folder for them.")
    try:
        found = np.load(str(file), mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"{file} is damaged ({error}). Delete its folder, and search again."
        ) from None
    if found.shape != shape:
        raise UserError(f"{file} has the shape {found.shape}, not {shape}. Delete its folder.")
    return found


def description(engine: Engine, texts: Sequence[str], max_length: int | None) -> dict[str, object]:
    """A workdir and its export have the same digests."""
    weights, documents = hashlib.sha256(engine.tokenizer.fingerprint.encode()), hashlib.sha256()
    for part in "encoder", "projection":
        for _, module in sorted(engine.params.get(part, {}).items()):
            for leaf in jax.tree.leaves(plain(module)):
                weights.update(np.ascontiguousarray(leaf, np.float32).data)
    for text in texts:
        documents.update(f"{len(text)} {text}".encode(errors="backslashreplace"))
    pooling = engine.source.head.pooling
    settings = dataclasses.asdict(pooling) | {"max_length": engine.length(max_length)}
    settings |= {"prompts": pooling.prompt("document"), "default_prompt": ""}
    return {
        "format_version": FORMAT_VERSION,
        "model": engine.source.name,
        "dtype": engine.config.dtype,
        "weights": weights.hexdigest(),
        "settings": json.loads(json.dumps(settings)),
        "documents": documents.hexdigest(),
    }
