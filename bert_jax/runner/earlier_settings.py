"""Gives unset keys the values of an earlier run: the one that is continued, or the model's."""

from bert_jax.config import Draft, default_config, flatten
from bert_jax.config.key import Resume
from bert_jax.config.tasks import as_it_ran, resume_rule
from bert_jax.heads.head import ANSWER_LENGTHS
from bert_jax.runner.fitting import FOR_DEVICES
from bert_jax.storage.source import Source, TrainingData
from bert_jax.storage.workdir import Description
from bert_jax.training.named_optimizers import ARGUMENTS

OPTIMIZER_DECAYS = "it is left to the given optimizer"

_FILES = ("data.dir", "data.train", "data.dev", "data.test")
# These say how the run's own files are read.
_WITH_FILES = (
    *(*_FILES, "data.sheet", "data.encoding", "data.text", "data.pair", "data.label"),
    *("data.languages", "data.first_stage", "data.bm25", "data.ignore_identical_ids"),
)
# Each start says these for itself.
_NOT_FOR_TRAINING = (
    *(*_FILES, "data.unlabelled", "init", "vocab", "objective.teacher", "resume_from"),
    *("mode", "name", "mesh.fsdp"),
)


def choices(draft: Draft, earlier: Description) -> None:
    """For a resume or a branch: what the earlier run chose stays, whatever the rules say by now.

    What its user set is not taken, so that a command which leaves a flag out is another run.
    """
    stored = as_it_ran(draft.task, flatten(earlier.config))
    left_out = {*earlier.given, *_NOT_FOR_TRAINING}
    if stored["optimizer.name"] != draft.given.get("optimizer.name", stored["optimizer.name"]):
        left_out |= {f"optimizer.{name}" for name in (*ARGUMENTS, "weight_decay")}
    if draft["resume_from"] and OPTIMIZER_DECAYS in earlier.reasons.values():
        left_out.add("optimizer.weight_decay")  # The branch may have another optimizer.
    for key, value in stored.items():
        reason = earlier.reasons.get(key, "")
        if key not in left_out and reason != FOR_DEVICES:  # The devices may be others by now.
            is_default = flatten({key: draft[key]}) == {key: value}
            draft.choose(key, value, reason or ("" if is_default else "as in the earlier run"))


def the_rest(draft: Draft, earlier: Description, *rules: Resume) -> None:
    """Once the keys with these rules are known to agree, no rule may choose them otherwise."""
    for key, value in as_it_ran(draft.task, flatten(earlier.config)).items():
        if resume_rule(draft.task, key) in rules and key not in _NOT_FOR_TRAINING:
            draft.choose(key, value)


def data_settings(draft: Draft, trained: TrainingData) -> None:
    """For evaluation. Once the user names any file, none of the run's files is read."""
    if trained.task != draft.task:
        return
    stored = as_it_ran(draft.task, flatten({"data": dict(trained.settings)}))
    is_other = draft.given.get("data.name") not in (None, stored.get("data.name"))
    has_files = is_other or any(draft[key] for key in _FILES)
    for key, value in stored.items():
        if not key.startswith("data.") or key == "data.pack":
            continue
        if key == "data.row_lengths" or (key in _FILES and not has_files):
            draft.change(key, value)  # They decide which records the workdir has.
        elif value is not None and not (has_files and key in _WITH_FILES):
            draft.choose(key, value)


def with_data_of(trained: Source) -> Draft:
    """An evaluation of a fine-tuned model on the files of its training."""
    config = default_config(trained.data.task)
    config.mode, config.init = "eval", trained.name
    from_source(draft := Draft(config), trained)
    return draft


def from_source(draft: Draft, source: Source) -> None:
    """The same from a fine-tuned model, and from its head where it was not trained here."""
    data_settings(draft, source.data)
    for name in "max_length", "context", *ANSWER_LENGTHS:
        if (value := getattr(source.head, name)) is not None:
            draft.choose(f"data.{name}", value)
