"""What a run leaves behind, and tells the user, once it has diverged."""

import itertools
import shlex
from collections.abc import Sequence

from etils import epath
from ml_collections import ConfigDict

from bert_jax import paths
from bert_jax.errors import Diverged, UserError
from bert_jax.runtime import hosts
from bert_jax.storage import checkpoints, workdir


def after_divergence(
    error: Diverged, config: ConfigDict, folder: epath.Path, arguments: Sequence[str] | None
) -> UserError:
    """Leaves the workdir at its last healthy checkpoint, and gives the error that says so."""
    if not error.step:  # In an evaluation of the source's own weights.
        return UserError(f"{error.cause[0].upper()}{error.cause[1:]}.")
    healthy = error.healthy_step
    if hosts.is_first():
        last = max(healthy or 0, error.best_step or 0)
        checkpoints.set_aside_after(folder / workdir.CHECKPOINTS, last, "diverged_checkpoints")
    changes = {"config.optimizer.learning_rate": f"{config.optimizer.learning_rate / 3:.2g}"}
    names = (f"{folder}_retry{n if n > 1 else ''}" for n in itertools.count(1))
    changes["workdir"] = next(name for name in names if not paths.absolute(name).exists())
    advice = "No checkpoint was seen to be healthy. To start again with a lower rate"
    if healthy is not None:
        changes["config.resume_from"] = f"{folder}@{healthy}"
        advice = (
            f"The last healthy checkpoint, of step {healthy}, is kept. To go on from it with a "
            "lower rate (another seed would give other batches)"
        )
    if error.best_step:
        advice = f"The best checkpoint, of step {error.best_step}, stays in {folder}. {advice}"
    flags = [f"--{key}={value}" for key, value in changes.items()]
    if arguments is None:
        command = f"run again with\n  {shlex.join(flags)}"
    else:
        kept = [
            word
            for word in arguments
            if word[2:].partition("=")[0] not in changes or "=" not in word
        ]
        command = f"run\n  python -m bert_jax.main {shlex.join([*kept, *flags])}"
    message = f"Training diverged at step {error.step}: {error.cause}.\n{advice}, {command}"
    hosts.wait("the diverged checkpoints are set aside")
    return Diverged(message, error.step, healthy, error.best_step)
