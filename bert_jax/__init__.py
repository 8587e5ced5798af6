"""BERT in JAX: pre-training, fine-tuning and inference."""

from typing import TYPE_CHECKING

from bert_jax.config import default_config, get_config
from bert_jax.errors import Stopped, UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from bert_jax.inference.bert import Bert
    from bert_jax.paths import PathLike

__version__ = "0.1.0"
__all__ = ["Stopped", "UserError", "default_config", "get_config", "load", "run"]

# The two entry points import JAX when they are called, so that `--help`, a mistyped key and the
# workers of `prepare` do not wait for it.


def load(source: "PathLike", lowercase: bool | None = None) -> "Bert":
    """Opens a Hub id, a Hugging Face folder or a workdir (`WORKDIR@STEP` picks a checkpoint)."""
    from bert_jax.inference.bert import Bert
    from bert_jax.weights.lookup import open_source

    return Bert(open_source(source, lowercase))


def run(
    config: "ConfigDict | str", workdir: "PathLike | None" = None
) -> dict[str, dict[str, float]]:
    """Does what `python -m bert_jax.main` does, and gives the contents of `results.json`."""
    from bert_jax import runner
    from bert_jax.console import show_messages

    show_messages()
    return runner.run(config, workdir)
