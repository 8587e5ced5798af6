"""Keeps a thread some items ahead of their reader."""

import collections
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

Item = TypeVar("Item")


def fetched_ahead(
    fetch: Callable[[], Item | None], pool: futures.Executor, depth: int
) -> Iterator[Item]:
    """What `fetch` gives, until that is None. The pool has one thread. Errors reach the reader."""
    ahead = collections.deque(pool.submit(fetch) for _ in range(depth))
    while (item := ahead.popleft().result()) is not None:
        ahead.append(pool.submit(fetch))
        yield item
