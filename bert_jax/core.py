"""The functional core, for a head or a task of your own. docs/extending.md has an example."""

from bert_jax.data.packing import Example, join, lay_out
from bert_jax.model.config import EncoderConfig, preset
from bert_jax.model.dropout import Seeds, dropout, fold
from bert_jax.model.encoder import Batch, Encoder, Params
from bert_jax.model.heads import Classifier, MaskedLM, PretrainingModel, TokenClassifier
from bert_jax.tasks.finetuning import Split, make_task
from bert_jax.training.task import Evaluation, Task, weighted
from bert_jax.weights.source import Source

__all__ = [
    "Batch", "Classifier", "Encoder", "EncoderConfig", "Evaluation", "Example", "MaskedLM",
    "Params", "PretrainingModel", "Seeds", "Source", "Split", "Task", "TokenClassifier", "dropout",
    "fold", "join", "lay_out", "make_task", "preset", "weighted",
]  # fmt: skip
