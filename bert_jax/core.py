"""The functional core, for a head, a task, an objective or an architecture of your own."""

from bert_jax.corpus.steps import Document
from bert_jax.data.manifest import Records
from bert_jax.data.masking import Masking, mask, unmask
from bert_jax.data.packing import Example, join, lay_out
from bert_jax.data.pretraining import every_row
from bert_jax.families import preset, register_family
from bert_jax.families.family import Family
from bert_jax.heads.classifier import Classifier
from bert_jax.heads.head import Head
from bert_jax.heads.kind import HeadKind, OutputColumns, Request
from bert_jax.heads.masked_lm import MaskedLM, MaskedLMHead, PretrainingModel
from bert_jax.heads.question_answering import QuestionAnswerer
from bert_jax.heads.registry import register_head
from bert_jax.heads.tagger import TokenClassifier
from bert_jax.model.attention import Layout, attend, attention_mask, distances
from bert_jax.model.config import Blocks, EncoderConfig, LayerKind, register_blocks
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.layers import dense
from bert_jax.model.pooling import mean_pool
from bert_jax.objectives.mlm import make as mlm_objective
from bert_jax.objectives.objective import Objective, ObjectiveInputs, mlm_metrics
from bert_jax.runtime.devices import host_rows
from bert_jax.storage.source import Source
from bert_jax.tasks.common.finetuning import Split, make_task
from bert_jax.tasks.pretraining.pretrain import build as pretraining_task
from bert_jax.tasks.pretraining.pretrain import find_records
from bert_jax.tasks.registry import build_task
from bert_jax.training.task import About, Evaluation, Task, weighted

__all__ = [
    "About", "Batch", "Blocks", "Classifier", "Document", "Encoder", "EncoderConfig", "Evaluation",
    "Example", "Family", "Head", "HeadKind", "LayerKind", "Layout", "MaskedLM", "MaskedLMHead",
    "Masking", "Objective", "ObjectiveInputs", "OutputColumns", "Params", "PretrainingModel",
    "QuestionAnswerer", "Records", "Request", "Seeds", "Source", "Split", "Task", "TokenClassifier",
    "attend", "attention_mask", "build_task", "dense", "distances", "dropout", "every_row",
    "find_records", "fold", "host_rows", "join", "lay_out", "make_task", "mask", "mean_pool",
    "mlm_metrics", "mlm_objective", "preset", "pretraining_task", "register_blocks",
    "register_family", "register_head", "unmask", "weighted",
]  # fmt: skip
