"""The signals that the loop acts on: SIGTERM, SIGHUP and Ctrl-C to stop, SIGUSR1 for a profile."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from bert_jax.runtime import devices

_highest = jax.jit(jnp.max)


class Requests:
    def __init__(self, mesh: Mesh) -> None:
        # The number of the signal that asked this host to stop.
        self.stop = 0
        self.profile = False
        self._mesh, self._vote = mesh, None

    def agreed_stop(self) -> int:
        """The number of a signal that any host got, on all hosts at once. Call it at every step.

        JAX's own sync point fires once in a process's life, and misses a signal that comes before
        a resumed run's first step.
        """
        if jax.process_count() == 1:
            return self.stop
        own = np.full(self._mesh.size, self.stop, np.int32)
        # The vote is read a step late, so that no device waits for it.
        earlier, self._vote = self._vote, _highest(devices.put(own, devices.by_rows(self._mesh)))
        return 0 if earlier is None else int(earlier)


@contextlib.contextmanager
def noted(mesh: Mesh) -> Iterator[Requests]:
    """A second Ctrl-C acts at once."""
    requests = Requests(mesh)

    def stop(number: int, _: Any) -> None:
        if number == signal.SIGINT and requests.stop:
            raise KeyboardInterrupt
        requests.stop = requests.stop or number

    def profile(*_: Any) -> None:
        requests.profile = True

    handlers = dict.fromkeys([signal.SIGINT, *_endings()], stop)
    with _handled(handlers | {signal.SIGUSR1: profile}):
        yield requests


def raised() -> contextlib.AbstractContextManager[None]:
    """Inside, a signal that would end the process raises SystemExit, so that it can tidy up."""

    def stop(number: int, _: Any) -> None:
        raise SystemExit(128 + number)

    return _handled(dict.fromkeys(_endings(), stop))


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[int, Any], None]]:
    """Ctrl-C, or a signal that would end the process, acts only afterwards. Gives the handler."""
    numbers = []

    def note(number: int, _: Any) -> None:
        numbers.append(number)

    try:
        with _handled(dict.fromkeys([signal.SIGINT, *_endings()], note)):
            yield note
    finally:
        if numbers:
            signal.raise_signal(numbers[0])


def _endings() -> list[signal.Signals]:
    """systemd sends SIGHUP straight after SIGTERM at a shutdown. Under nohup it is no stop."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGTERM]
    return [signal.SIGTERM, signal.SIGHUP]


@contextlib.contextmanager
def _handled(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
