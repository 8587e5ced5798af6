"""Looks for wrong labels among the rows that a run of `classify` was trained on."""

from bert_jax.errors import UserError
from bert_jax.runner.earlier_settings import with_data_of
from bert_jax.runtime import process
from bert_jax.storage.lookup import open_source
from bert_jax.tasks.classification import wrong_labels
from bert_jax.tasks.classification.labelled_tables import Tables


def suspects_of(workdir: str) -> list[wrong_labels.Suspect] | None:
    """None unless the run learnt one class for each text."""
    trained = open_source(workdir)
    if trained.data.task != "classify" or trained.head.target != "class":
        return None
    with process.quiet_logger("bert_jax"):
        tables = Tables(with_data_of(trained).locked(), trained)
        rows = tables.read("train")
    if len(rows) > wrong_labels.MOST_ROWS or len(trained.head.labels) > wrong_labels.MOST_CLASSES:
        raise UserError(
            f"That takes {wrong_labels.MOST_ROWS:,} rows and {wrong_labels.MOST_CLASSES:,} classes "
            "at most."
        )
    classes, model = tables.gold(rows, trained.head), trained
    # The model that it began from has not learnt the wrong labels. But its vectors do not say how
    # the texts of a pair relate.
    if (init := trained.data.config["init"]) and len(tables.texts) == 1:
        model = open_source(init)
    process.tune()
    return wrong_labels.suspects(model, rows, classes, trained.head.labels)
