"""The errors that a user can act on. Commands print them without a traceback."""

import sys


class UserError(Exception):
    """A mistake in a config, an argument or a file. The message names the cause and the remedy."""


class Stopped(Exception):
    """Training saved a checkpoint and ended early, because a signal asked it to."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def is_for_user(error: BaseException) -> bool:
    """A mistake, or trouble with a file. For buckets, TensorFlow raises errors of its own."""
    tf = sys.modules.get("tensorflow")
    return isinstance(error, UserError | OSError) or bool(
        tf and isinstance(error, tf.errors.OpError)
    )
