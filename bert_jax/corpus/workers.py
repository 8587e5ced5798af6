"""A pool of processes for a stream of jobs, which neither runs ahead of it nor outlives a kill."""

import collections
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any

import loky

from bert_jax.errors import UserError
from bert_jax.runtime import process

_task: Callable[[Any], Any]


def in_parallel(task: Callable[[Any], Any], jobs: Iterable[Any], workers: int) -> Iterator[Any]:
    """The results, in order. `task` goes to each worker once."""
    jobs = iter(jobs)
    first = list(itertools.islice(jobs, 2))
    if workers <= 1 or len(first) < 2:
        yield from map(task, itertools.chain(first, jobs))
        return
    # A fork would copy the locks of JAX's threads, and a spawn would run the user's script again.
    pool = loky.ProcessPoolExecutor(
        workers, initializer=_start_worker, initargs=(task, os.getpid())
    )
    running: collections.deque[futures.Future[Any]] = collections.deque()
    try:
        for job in itertools.chain(first, jobs):
            running.append(pool.submit(_run, job))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    except futures.BrokenExecutor:
        raise UserError(
            "A worker process died, perhaps for lack of memory. Run the command again to go on, "
            "with fewer --workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=bool(running))


def _start_worker(task: Callable[[Any], Any], parent: int) -> None:
    global _task
    _task = task
    process.tokenize_on_one_core()  # The other workers have the other cores.
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(job: Any) -> Any:
    return _task(job)
