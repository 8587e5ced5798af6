"""The signals that the loop acts on: SIGTERM and Ctrl-C to stop, SIGUSR1 for a profile."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax

from bert_jax.training import hosts


@dataclasses.dataclass
class Requests:
    # The number of the signal that asked for a stop.
    stop: int = 0
    profile: bool = False

    def stop_at(self, step: int) -> int:
        """That number, if every host stops after this step."""
        if jax.distributed.is_initialized():
            return (self.stop or signal.SIGTERM) if hosts.is_preempted(step) else 0
        return self.stop


@contextlib.contextmanager
def noted() -> Iterator[Requests]:
    """A second Ctrl-C acts at once."""
    requests, distributed = Requests(), jax.distributed.is_initialized()

    def stop(number: int, _: Any) -> None:
        if number == signal.SIGINT and requests.stop:
            raise KeyboardInterrupt
        requests.stop = number
        if distributed:
            hosts.preempt()

    def profile(*_: Any) -> None:
        requests.profile = True

    handlers = {signal.SIGINT: stop, signal.SIGUSR1: profile}
    if not distributed:  # Else JAX listens for it, and has the hosts agree on a step.
        handlers[signal.SIGTERM] = stop
    before: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield requests
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
