"""The tasks, by the names that `config/tasks.py` declares their keys under."""

from etils import epath
from ml_collections import ConfigDict

from bert_jax.config import Draft
from bert_jax.storage.source import Source
from bert_jax.tasks import blimp, glue, squad, swag, xnli, xquad
from bert_jax.tasks.classification import classify
from bert_jax.tasks.common.kind import Builder
from bert_jax.tasks.pretraining import pretrain
from bert_jax.tasks.retrieval import embedding, reranker
from bert_jax.tasks.tagging import ner
from bert_jax.training.task import Task

TASK_KINDS = {
    "pretrain": pretrain.TASK,
    "classify": classify.TASK,
    "ner": ner.TASK,
    "embedding": embedding.TASK,
    "reranker": reranker.TASK,
    "glue": glue.TASK,
    "squad": squad.TASK,
    "swag": swag.TASK,
    "xnli": xnli.TASK,
    "xquad": xquad.TASK,
    "blimp": blimp.TASK,
}


def build_task(config: ConfigDict, source: Source, workdir: epath.Path) -> Task:
    """The config's built-in task, for a `build` of your own to change."""
    return TASK_KINDS[config.task].build(config, source, workdir)


def builder_of(draft: Draft) -> Builder:
    return draft.code.build or build_task
