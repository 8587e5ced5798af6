"""What the commands share: messages on standard error, and errors without a traceback."""

import contextlib
import io
import logging
import sys
from collections.abc import Callable, Sequence

import tqdm

from bert_jax.errors import Stopped, failure_status, is_for_user


class _AboveBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # A shutdown may close the terminal or the pipe first, which must not prevent the save.
        with contextlib.suppress(OSError):
            tqdm.tqdm.write(prefix + record.getMessage(), file=sys.stderr)


def show_messages() -> None:
    """Prints the package's log, unless the program has given the `bert_jax` logger a handler."""
    logger = logging.getLogger("bert_jax")
    if not logger.handlers:
        logger.addHandler(_AboveBar())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def exit_status(command: Callable[[], object]) -> int:
    """Runs a command. A mistake gives 1, divergence 3, and a signal 128 plus its number."""
    show_messages()
    # A label may not exist in the terminal's encoding.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except Stopped as stop:
        with contextlib.suppress(OSError):
            print(stop, file=sys.stderr)
        return 128 + stop.signal_number
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not is_for_user(error):
            raise
        print(f"error: {error}", file=sys.stderr)
        return failure_status(error)
    return 0
