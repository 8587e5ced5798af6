"""The functional core, for a head, a task or an architecture of your own."""

from bert_jax.data.packing import Example, join, lay_out
from bert_jax.families import preset, register_family
from bert_jax.families.family import Family
from bert_jax.heads.head import Head
from bert_jax.heads.kinds import HeadKind, register_head
from bert_jax.model.config import EncoderConfig, LayerKind
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.heads import Classifier, MaskedLM, PretrainingModel, TokenClassifier
from bert_jax.storage.source import Source
from bert_jax.tasks.finetuning import Split, make_task
from bert_jax.training.task import Evaluation, Task, weighted

__all__ = [
    "Batch", "Classifier", "Encoder", "EncoderConfig", "Evaluation", "Example", "Family", "Head",
    "HeadKind", "LayerKind", "MaskedLM", "Params", "PretrainingModel", "Seeds", "Source", "Split",
    "Task", "TokenClassifier", "dropout", "fold", "join", "lay_out", "make_task", "preset",
    "register_family", "register_head", "weighted",
]  # fmt: skip
