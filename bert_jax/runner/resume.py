"""The rules for which run may go on from which, and the refusals that name what differs."""

import hashlib
from collections.abc import Collection, Iterable
from typing import Any, NoReturn

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.config import Draft, flatten
from bert_jax.config.key import Resume
from bert_jax.config.tasks import as_it_ran, keys_of, resume_rule
from bert_jax.errors import UserError
from bert_jax.model.config import EncoderConfig
from bert_jax.runner import earlier_settings
from bert_jax.storage import checkpoints, workdir
from bert_jax.storage.locations import is_path, open_tokenizer, split_step
from bert_jax.storage.lookup import checkpoint_steps, open_source
from bert_jax.storage.workdir import Description
from bert_jax.training.task import Task

# The keys that name a model or a vocabulary, which a run reads only when it starts afresh.
ORIGINS = ("init", "vocab", "objective.teacher")

_FREE = (Resume.FREE, Resume.INCIDENTAL)
# Part of stored digests, so it must stay as it is.
_SHAPE = ("layers", "width", "heads", "mlp_width", "gelu", "positions", "norm_epsilon")


def earlier_run(folder: epath.Path, draft: Draft) -> Description | None:
    """The run that this config continues in the folder, if any. The draft takes its choices."""
    if (earlier := workdir.read_description(folder)) is None:
        workdir.check_unused(folder)
    if not (earlier and checkpoints.saved_steps(folder / workdir.CHECKPOINTS)):
        return None
    _check_same_task(folder, earlier, draft.task)
    if draft["mode"] == "train":
        earlier_settings.choices(draft, earlier)
    config = draft.locked()
    changes = _changes(earlier, config, draft.given, *_FREE)
    if not config.resume_from:  # It has done its work.
        changes.pop("resume_from", None)
    if config.mode == "train":
        changes = {k: v for k, v in changes.items() if k not in _data_locations(config)}
        changes = {k: v for k, v in changes.items() if not _has_moved(earlier, config, k)}
    else:
        # Each language has a split of its own, and the other two may be for data.test.
        for key in "data.languages", "data.encoding", "data.sheet":
            changes.pop(key, None)
        # How it was trained no longer matters. Its dev scores must stay those of its own data.
        binding = ("init", "model.read_layers", "data." if config.mode == "eval" else "data.name")
        given = {key for key, value in draft.given.items() if value not in ("", (), str(folder))}
        changes = {k: v for k, v in changes.items() if k.startswith(binding) and k in given}
    if changes and config.mode != "train":
        raise UserError(
            f"{folder} holds a different run:\n{_listed(changes.values())}To use its model with "
            f"other data or settings, name a new --workdir, and add --config.init={folder}"
        )
    if changes:
        refuse(folder, changes.values())
    if config.mode == "train":
        check_origins(folder, earlier, config)
        earlier_settings.the_rest(draft, earlier, Resume.FIXED, Resume.BRANCH)
    return earlier


def branch_point(draft: Draft) -> tuple[epath.Path, int, Description]:
    """The workdir, the step and the run that `resume_from` names. The draft takes its choices."""
    config = draft.locked()
    place, step = split_step(config.resume_from)
    if config.mode != "train":
        raise UserError(f"resume_from is for training. For mode={config.mode}, name it as init.")
    if (parent := workdir.read_description(origin := paths.absolute(place))) is None:
        raise UserError(f"resume_from is {config.resume_from}, and {origin} is not a workdir.")
    steps = checkpoint_steps(origin, step)
    _check_same_task(origin, parent, draft.task)
    earlier_settings.choices(draft, parent)
    changes = _changes(parent, draft.locked(), draft.given, *_FREE, Resume.BRANCH)
    for key in "resume_from", *_data_locations(config):
        changes.pop(key, None)
    if changes:
        raise UserError(
            f"resume_from names a different run:\n{_listed(changes.values())}Undo the change. "
            f"To take only its weights, use --config.init={config.resume_from} in its place."
        )
    earlier_settings.the_rest(draft, parent, Resume.FIXED)
    return origin, steps[-1] if step is None else step, parent


def check_new_workdir(folder: epath.Path, config: ConfigDict) -> None:
    if config.resume_from and paths.absolute(split_step(config.resume_from)[0]) == folder:
        raise UserError(f"resume_from leaves {folder} as it is. Name a new folder with --workdir.")


def check_same_data(
    folder: epath.Path, earlier: Description, config: ConfigDict, task: Task
) -> None:
    if sorted(task.fingerprint.split()) != sorted(earlier.data_fingerprint.split()):
        keys = _data_locations(config)
        changes = _changes(earlier, config, keys)
        named = ", ".join(key for key in keys if flatten(config)[key])
        moved = [changes[key] for key in keys if key in changes]
        refuse(folder, [f"the data has other contents ({named or 'data.dir'})", *moved])


def check_same_dev_data(folder: epath.Path, earlier: Description, task: Task) -> None:
    """A trained workdir's scores stay those of the data that chose its checkpoint."""
    log = folder / workdir.METRICS_FILE
    for split, evaluation in task.evaluations.items():
        changed = evaluation.fingerprint not in ("", *earlier.data_fingerprint.split())
        if changed and not evaluation.at_end and log.exists() and f'"{split}/' in log.read_text():
            raise UserError(
                f"{folder} holds the scores of other data: the {split} split (data.dev or "
                "data.dir) has other contents than in training. To evaluate on it, name another "
                f"--workdir, and add --config.init={folder}"
            )


def origins(config: ConfigDict, strict: bool = False) -> dict[str, str]:
    """A digest of each model and vocabulary that the config names by a path."""
    digests = {key: _digest(config, key, strict) for key in (*ORIGINS, "model.add_tokens")}
    return {key: digest for key, digest in digests.items() if digest}


def check_origins(folder: epath.Path, earlier: Description, config: ConfigDict) -> None:
    """One that is gone does no harm, since the checkpoints hold all that was read from it."""
    shapes = {"init": earlier.encoder, "objective.teacher": earlier.objective.teacher}
    is_branch = earlier.config.get("resume_from")
    for key, digest in () if is_branch else origins(config).items():
        # Format 1 has no digests, and only the shape can be compared.
        known = earlier.origins.get(key) or (_shape(s) if (s := shapes.get(key)) else "")
        if not digest.startswith(known):
            last = checkpoints.saved_steps(folder / workdir.CHECKPOINTS)[-1:]
            go_on = [f" To go on all the same, use resume_from={folder}@{step}." for step in last]
            raise UserError(
                f"{folder} holds a different run: {key} is {flatten(config)[key]}, which now holds "
                "another model or vocabulary than when that run began. Name the earlier one "
                f"(WORKDIR@STEP picks a checkpoint), or another --workdir.{''.join(go_on)}"
            )


def permanent_steps(folder: epath.Path, earlier: Description, config: ConfigDict) -> list[int]:
    """What the earlier start was told to keep for good stays, whatever this one is told."""
    saved, before = folder / workdir.CHECKPOINTS, earlier.config["checkpoint"]
    every, steps = before["keep_every"], checkpoints.saved_steps(saved)
    kept = {step for step in steps if every and step % every == 0}
    if before["keep_best"] and not config.checkpoint.keep_best and steps:
        best = checkpoints.metadata(saved, steps[-1]).best
        kept |= {best["step"]} if best else set()
    return sorted({*earlier.permanent_steps, *kept})


def refuse(folder: epath.Path, changes: Iterable[str]) -> NoReturn:
    raise UserError(
        f"{folder} holds a different run:\n{_listed(changes)}"
        "Undo the change to continue that run, or name another --workdir. There, "
        f"--config.resume_from={folder}@STEP goes on with another optimizer or seed, and "
        f"--config.init={folder} starts from its weights."
    )


def _listed(changes: Iterable[str]) -> str:
    return "".join(f"  {change}\n" for change in changes)


def _data_locations(config: ConfigDict) -> list[str]:
    """They may move if the data's fingerprint stays the same."""
    keys = keys_of(config.task).values()
    return [key.name for key in keys if key.resume is Resume.MOVABLE and key.name not in ORIGINS]


def _has_moved(earlier: Description, config: ConfigDict, key: str) -> bool:
    return (
        key in ORIGINS and key in earlier.origins and earlier.origins[key] == _digest(config, key)
    )


def _check_same_task(folder: epath.Path, earlier: Description, task: str) -> None:
    if earlier.config["task"] != task:
        refuse(folder, [f"task was {earlier.config['task']!r}, is now {task!r}"])


def _changes(
    earlier: Description, config: ConfigDict, given: Collection[str], *allowed: Resume
) -> dict[str, str]:
    before = as_it_ran(config.task, flatten(earlier.config))
    now: dict[str, Any] = flatten(config)
    # Once its folder is deleted, a name is no longer made absolute.
    for key in *ORIGINS, "resume_from":
        if now.get(key) and str(paths.absolute(now[key])) == before[key]:
            now[key] = before[key]
    return {
        key: f"{key} was {before.get(key)!r}, is now {repr(now[key]) if key in given else 'unset'}"
        for key in now | before
        if now.get(key) != before.get(key) and resume_rule(config.task, key) not in allowed
    }


def _shape(encoder: EncoderConfig) -> str:
    return "".join(f"{getattr(encoder, field)} " for field in _SHAPE)


def _digest(config: ConfigDict, key: str, strict: bool = False) -> str:
    """Empty where the key names nothing that can be read without a download."""
    name = flatten(config).get(key, "")
    if len(name) > 255 and "/" not in name or not is_path(name):  # A list of words can be long.
        return ""
    try:
        if key == "model.add_tokens":
            return hashlib.sha256(b" ".join(paths.absolute(name).read_bytes().split())).hexdigest()
        if key == "vocab":
            return open_tokenizer(name, config.lowercase).fingerprint
        source = open_source(name, config.lowercase)
        weights = checkpoints.checksum(source.read_params())
    except UserError:
        if strict:
            raise
        return ""  # It is no longer a model, which is the same as being gone.
    return f"{_shape(source.config)}{source.tokenizer.fingerprint} {weights}"
