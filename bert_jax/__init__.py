"""BERT in JAX: pre-training, fine-tuning and inference."""

from typing import TYPE_CHECKING, Any

from bert_jax.config import Draft, default_config, get_config
from bert_jax.config.loading import Code
from bert_jax.errors import Diverged, Stopped, UserError

if TYPE_CHECKING:
    from ml_collections import ConfigDict

    from bert_jax.inference.bert import Bert
    from bert_jax.paths import PathLike
    from bert_jax.tasks.common.kind import Builder
    from bert_jax.training.optimizer import MakeOptimizer
    from bert_jax.training.settings import OnLog

__version__ = "0.1.0"
__all__ = [
    "Diverged", "Stopped", "UserError", "default_config", "export", "get_config", "load", "run",
    "tune_process",
]  # fmt: skip

# The entry points import JAX when they are called, so that `--help`, a mistyped key and the
# workers of `prepare` do not wait for it.


def load(source: "PathLike", lowercase: bool | None = None, dtype: str = "float32") -> "Bert":
    """Opens `ORG/NAME[@REVISION]`, a Hugging Face or TensorFlow 1 folder, or `WORKDIR[@STEP]`.

    `dtype="bfloat16"` is for an accelerator, or a CPU with such instructions. Results stay float32.
    """
    from bert_jax.inference.bert import Bert
    from bert_jax.storage.lookup import open_source

    return Bert(open_source(source, lowercase), dtype)


def run(
    config: "ConfigDict | str",
    workdir: "PathLike | None" = None,
    *,
    train: Any = None,
    dev: Any = None,
    test: Any = None,
    build: "Builder | None" = None,
    optimizer: "MakeOptimizer | None" = None,
    on_log: "OnLog | None" = None,
) -> dict[str, dict[str, float]]:
    """Does what `python -m bert_jax.main` does, and gives the contents of `results.json`.

    `train`, `dev` and `test` are examples in memory, in place of files. `build` makes a task of
    your own, in place of the config's. `optimizer` is a function from the learning-rate schedule
    to an optax transformation, in place of `optimizer.name`. `on_log` is called on the first host
    with the step and the values of each line of `metrics.jsonl`. Each of the three takes the place
    of the config file's function of that name. It calls `tune_process`.
    """
    from bert_jax.console import show_messages
    from bert_jax.runner.run import run

    show_messages()
    draft = Draft(get_config(config) if isinstance(config, str) else config)
    code = draft.code
    draft.code = Code(build or code.build, optimizer or code.optimizer, on_log or code.on_log)
    examples = {"train": train, "dev": dev, "test": test}
    return run(draft, workdir, {split: x for split, x in examples.items() if x is not None})


def tune_process() -> None:
    """Makes the process-wide settings with which a model runs fastest. Call it before `load`.

    It turns on JAX's persistent compilation cache. On a CPU it also has XLA use all of AVX-512,
    turns off JAX's asynchronous dispatch, and has glibc keep freed memory, so that the process
    gives it back only after a compilation.
    """
    from bert_jax.runtime import process

    process.tune()


def export(
    source: "PathLike",
    output: "PathLike",
    encoder_only: bool = False,
    onnx: bool = False,
    int8: bool = False,
    margin: float | None = None,
) -> str:
    """Writes a Hugging Face folder, and gives the name of its class in transformers.

    `onnx` adds `onnx/model.onnx`, and `int8` also `onnx/model_quantized.onnx`, which is refused
    if it loses more than `margin` points of the dev score.
    """
    from bert_jax.storage.export import export
    from bert_jax.storage.lookup import open_source

    if margin is not None and not (int8 and margin >= 0):
        raise UserError("margin goes with int8, and must be 0 or more.")
    if not (onnx or int8):
        return export(open_source(source), output, encoder_only)
    from bert_jax.console import show_messages
    from bert_jax.shipping.export import export_onnx

    show_messages()
    return export_onnx(open_source(source), output, encoder_only, int8, margin)
