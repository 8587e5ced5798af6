"""Zero-shot transfer: trains on SQuAD, and scores each language of XQuAD."""

import dataclasses

from etils import epath
from ml_collections import ConfigDict

from bert_jax.io.datasets.nli import language_of
from bert_jax.io.datasets.squad import read_questions
from bert_jax.storage.source import Source
from bert_jax.tasks import squad
from bert_jax.tasks.common import held_out, languages
from bert_jax.tasks.common.kind import TaskKind
from bert_jax.training.task import Task


def build(config: ConfigDict, source: Source, folder: epath.Path) -> Task:
    squad.check(config, source)
    found = languages.by_split(
        config,
        lambda f: {language_of(f): read_questions([f])},
        r"[-_.][a-z]{2}\.json",
        "xquad.de.json",
    )
    splits, tuned = {}, squad.Tuned()
    for name, questions in found.items():
        # Every language has the same question ids, and so its own folder of predictions.
        own = folder / "predictions" / name
        split = squad.make_split(config, source, own, name, questions, tuned)
        splits[name] = dataclasses.replace(split, is_scored_test=name.startswith("test"))
    identities = {name: squad.identities_of(questions) for name, questions in found.items()}
    return held_out.with_overlap(squad.make_task(config, source, splits), source, identities)


TASK = TaskKind(build, squad.outline)
