"""The errors that a user can act on. Commands print them without a traceback."""

import sys


class UserError(Exception):
    """A mistake in a config, an argument or a file. The message names the cause and the remedy."""


class Diverged(UserError):
    """The loss is not finite, or stays far above its earlier level. A restart would repeat it."""

    # Launch scripts restart a run that failed, but not one that ended with this.
    EXIT_STATUS = 3

    def __init__(
        self,
        cause: str,
        step: int = 0,
        healthy_step: int | None = None,
        best_step: int | None = None,
    ) -> None:
        super().__init__(cause)
        self.cause, self.step = cause, step
        # The checkpoints to go back to, if there are any.
        self.healthy_step, self.best_step = healthy_step, best_step


class Stopped(Exception):
    """Training saved a checkpoint and ended early, because a signal asked it to."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def failure_status(error: BaseException) -> int:
    return Diverged.EXIT_STATUS if isinstance(error, Diverged) else 1


def is_for_user(error: BaseException) -> bool:
    """A mistake, or trouble with a file. For buckets, TensorFlow raises errors of its own."""
    tf = sys.modules.get("tensorflow")
    return isinstance(error, UserError | OSError) or bool(
        tf and isinstance(error, tf.errors.OpError)
    )
