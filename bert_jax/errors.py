"""The errors that a user can act on. Commands print them without a traceback."""


class UserError(Exception):
    """A mistake in a config, an argument or a file. The message names the cause and the remedy."""


class Stopped(Exception):
    """Training saved a checkpoint and ended early, because a signal asked it to."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number
