"""Finds what the name of a source means: a workdir, a Hugging Face folder or a Hub id."""

import functools
import re

from etils import epath

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.wordpiece import WordPiece, read_wordpiece
from bert_jax.training import checkpoints, workdir
from bert_jax.weights import huggingface
from bert_jax.weights.source import Source

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def open_source(name: paths.PathLike, lowercase: bool | None = None) -> Source:
    """Reads the shape and the vocabulary; weights are read when asked for."""
    name = str(name)
    place, step = _split_step(name)
    folder = _locate(place, weights=True)
    description = workdir.read_description(folder) if folder.is_dir() else None
    if description is None:
        if step is not None or not (folder.is_dir() and (folder / "config.json").exists()):
            raise UserError(
                f"{name} is not a model. Name a workdir (WORKDIR@STEP picks a checkpoint), a "
                "Hugging Face folder with config.json, or a Hub id."
            )
        return huggingface.read_source(name, folder, read_wordpiece(folder, lowercase))

    saved = folder / workdir.CHECKPOINTS
    if not (steps := checkpoints.saved_steps(saved)):
        raise UserError(f"The workdir {folder} has no checkpoint yet. Train there first.")
    if step is not None and step not in steps:
        raise UserError(f"{folder} has no checkpoint of step {step}. Pick one of {steps}.")
    step = checkpoints.default_step(saved) if step is None else step
    return Source(
        name,
        description.encoder,
        read_wordpiece(folder, lowercase),
        functools.partial(checkpoints.load_params, saved, step),
        description.labels,
        description.notes | checkpoints.dev_scores(saved, step),
    )


def open_tokenizer(name: paths.PathLike, lowercase: bool | None = None) -> WordPiece:
    """The tokenizer of a source, of a vocabulary file, or of any folder that has one."""
    return read_wordpiece(_locate(_split_step(str(name))[0], weights=False), lowercase)


def settled(name: str) -> str:
    """The name in a form that means the same from any folder."""
    return (
        str(paths.absolute(name))
        if name and paths.absolute(_split_step(name)[0]).exists()
        else name
    )


def _split_step(name: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"(.+)@(\d+)", name)
    if match and not paths.absolute(name).exists():
        return match[1], int(match[2])
    return name, None


def _locate(name: str, weights: bool) -> epath.Path:
    if (path := paths.absolute(name)).exists():
        return path
    if name.endswith(".txt") or not _HUB_ID.fullmatch(name):
        raise UserError(f"{path} does not exist. Check the path.")
    return huggingface.download(name, weights)
