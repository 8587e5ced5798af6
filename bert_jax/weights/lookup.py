"""Finds what the name of a source means: a workdir, another library's folder or a Hub id."""

import functools

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.text.files import read_tokenizer
from bert_jax.training import checkpoints, workdir
from bert_jax.weights import huggingface, tensorflow1
from bert_jax.weights.locations import locate, split_step
from bert_jax.weights.source import Source
from bert_jax.weights.their_config import encoder_config


def open_source(name: paths.PathLike, lowercase: bool | None = None) -> Source:
    """Reads the shape and the vocabulary; weights are read when asked for."""
    name = str(name)
    place, step = split_step(name)
    folder = locate(place, weights=True)
    description = workdir.read_description(folder) if folder.is_dir() else None
    if description is None:
        if step is None and folder.is_dir() and (folder / "config.json").exists():
            # Another architecture is refused by its name, whatever tokenizer it has.
            encoder_config(paths.read_json(folder / "config.json"), folder / "config.json")
            return huggingface.read_source(name, folder, read_tokenizer(folder, lowercase))
        if step is None and (prefix := tensorflow1.find_checkpoint(folder)):
            return tensorflow1.read_source(name, prefix, lowercase)
        raise UserError(
            f"{name} is not a model. Name a workdir (WORKDIR@STEP picks a checkpoint), a Hugging "
            "Face folder with config.json, a folder with bert_model.ckpt, or a Hub id."
        )

    saved = folder / workdir.CHECKPOINTS
    if not (steps := checkpoints.saved_steps(saved)):
        raise UserError(f"The workdir {folder} has no checkpoint yet. Train there first.")
    if step is not None and step not in steps:
        raise UserError(f"{folder} has no checkpoint of step {step}. Pick one of {steps}.")
    step = checkpoints.default_step(saved) if step is None else step
    return Source(
        name,
        description.encoder,
        read_tokenizer(folder, lowercase),
        functools.partial(checkpoints.load_params, saved, step),
        description.labels,
        description.notes | checkpoints.dev_scores(saved, step),
    )
