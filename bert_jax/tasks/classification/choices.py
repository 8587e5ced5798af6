"""What `classify` chooses for its model and its data: the kind of start, and the budget."""

from ml_collections import ConfigDict

from bert_jax.config import Draft, rules
from bert_jax.data import splitting
from bert_jax.errors import UserError
from bert_jax.runtime import process
from bert_jax.storage.source import Source
from bert_jax.tasks.classification import vector_start
from bert_jax.tasks.classification.labelled_tables import Tables
from bert_jax.tasks.common import finetuning
from bert_jax.tasks.common.starting_model import named_or_random
from bert_jax.text.tokenizer import Tokenizer


def open_model(draft: Draft, fallback: Tokenizer | None) -> Source:
    """With an embedding model, it chooses the settings for a head that starts from its vectors."""
    source, config = named_or_random(draft, fallback), draft.locked()
    if config.mode != "train":
        return source
    is_plain = not (source.is_random or config.objective.teacher or config.model.read_layers)
    if config.model.pooling != "none" and not is_plain:
        raise UserError("model.pooling needs init, and no model.read_layers or objective.teacher.")
    if config.data.folds and _knows_rows(config, source):
        raise UserError(f"{source.name} was trained on some of the rows. Set data.folds=0.")
    could_start = config.model.pooling != "none" or (is_plain and source.is_embedding_model)
    if could_start and finetuning.names_files(config):  # `plan` and `check` may have none.
        _choose_vector_start(draft, source)
    pooling = draft["model.pooling"]
    return source if pooling == "none" else vector_start.reading_vectors(source, pooling)


def _choose_vector_start(draft: Draft, source: Source) -> None:
    with process.quiet_logger("bert_jax"):  # `build` describes the data.
        tables = Tables(config := draft.locked(), source)
        head = tables.head(rows := tables.read("train"))
    has_classes = head.target == "class" and len(head.labels) <= vector_start.MOST_CLASSES
    if has_classes and len(tables.texts) == 1:
        pooling = "cls" if source.head.pooling.mode == "cls" else "mean"
        draft.choose("model.pooling", pooling, "the head starts from init's frozen vectors")
    if draft["model.pooling"] == "none":
        return
    draft.choose("model.dropout", 0, "the head is fitted without it")
    has_dev = finetuning.split_files(config, "dev", required=False)
    is_open = draft.is_unset("data.dev_share") and not (has_dev or config.eval.every)
    if is_open and len(rows) < rules.FEWEST_TO_HOLD_OUT and not _knows_rows(config, source):
        draft.choose("data.folds", rules.FOLDS, f"{len(rows)} rows are too few to hold some out")


def _knows_rows(config: ConfigDict, source: Source) -> bool:
    if (trained := source.data.read_texts()) is None:
        return False
    with process.quiet_logger("bert_jax"):
        rows = Tables(config, source).read("train")
    examples = [splitting.of_texts(row.fields[:-1]) for row in rows]
    return bool(splitting.are_among(examples, trained).any())


def budget(draft: Draft, source: Source) -> rules.Budget:
    if draft["model.pooling"] != "none":
        return rules.FROM_VECTORS
    return rules.TAUGHT_CLASSES if draft["objective.teacher"] else rules.CLASSES
