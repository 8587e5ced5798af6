"""Finds what the name of a source means: a workdir, another library's folder or a Hub id."""

import dataclasses
import functools

from etils import epath
from flax import traverse_util

from bert_jax import paths
from bert_jax.errors import UserError
from bert_jax.heads.head import Thresholds
from bert_jax.heads.registry import HEADS
from bert_jax.model.encoder import Params
from bert_jax.storage import checkpoints, huggingface, tensorflow1, workdir
from bert_jax.storage.locations import is_path, locate, split_step
from bert_jax.storage.source import Source, TrainingData
from bert_jax.text.files import read_tokenizer


def open_source(name: paths.PathLike, lowercase: bool | None = None) -> Source:
    """Reads the shape and the vocabulary; weights are read when asked for."""
    name = str(name)
    place, step = split_step(name)
    folder = locate(place, weights=True)
    description = workdir.read_description(folder) if folder.is_dir() else None
    if description is None:
        if step is None and folder.is_dir() and (folder / "config.json").exists():
            # The Hub's cache names a folder after its commit.
            revision = "" if is_path(name) else f"{name.partition('@')[0]}@{folder.name}"
            source = huggingface.read_source(name, folder, lowercase)
            return dataclasses.replace(source, revision=revision)
        if step is None and (prefix := tensorflow1.find_checkpoint(folder)):
            return tensorflow1.read_source(name, prefix, lowercase)
        raise UserError(
            f"{name} is not a model, or a run there has not saved one. Name a workdir "
            "(WORKDIR@STEP picks a checkpoint), a Hugging Face folder with config.json, a folder "
            "with bert_model.ckpt, or a Hub id."
        )

    checkpoint_steps(folder, step)
    saved = folder / workdir.CHECKPOINTS
    step = checkpoints.default_step(saved) if step is None else step
    scores = checkpoints.metadata(saved, step).dev

    def read_params() -> Params:
        params = checkpoints.load_params(saved, step)
        for name in params.keys() & HEADS.keys():
            params[name] = HEADS[name].tuned(params[name], scores)
        return params

    return Source(
        name,
        description.encoder,
        read_tokenizer(folder, lowercase),
        read_params,
        notes=description.notes | scores,
        head=description.head,
        thresholds=Thresholds.among(scores),
        objective=description.objective.at_step(step),
        data=dataclasses.replace(training_data(folder, description), scores=scores),
        revision=description.revision,
    )


def training_data(folder: epath.Path, description: workdir.Description) -> TrainingData:
    """Nothing, if the workdir holds only the evaluation of some other model."""
    if (config := description.config)["mode"] != "train":
        return TrainingData()
    read_texts = functools.partial(workdir.read_trained_texts, folder)
    by_key = traverse_util.flatten_dict(config, sep=".")
    return TrainingData(config["task"], config["data"], read_texts, by_key)


def checkpoint_steps(folder: epath.Path, wanted: int | None) -> list[int]:
    """Those of a workdir. It refuses one that has none, or lacks the one that is wanted."""
    workdir.check_path(folder)
    if not (steps := checkpoints.saved_steps(folder / workdir.CHECKPOINTS)):
        raise UserError(f"The workdir {folder} has no checkpoint yet. Train there first.")
    if wanted is not None and wanted not in steps:
        raise UserError(f"{folder} has no checkpoint of step {wanted}. Pick one of {steps}.")
    return steps
