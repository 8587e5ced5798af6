"""A place to append logs. A bucket cannot append, so there they are written locally and copied."""

import pathlib
import tempfile
import time
from concurrent import futures

from etils import epath

from bert_jax import paths

_COPY_SECONDS = 60


class LogFolder:
    def __init__(self, workdir: epath.Path, kept: str) -> None:
        """Write under `local`. `kept` is the one file that goes on from an earlier start."""
        self._workdir, self._remote = workdir, paths.is_remote(workdir)
        self._scratch = tempfile.TemporaryDirectory(prefix="bert_jax_logs_")
        self.local = pathlib.Path(self._scratch.name if self._remote else workdir)
        if self._remote and (workdir / kept).exists():
            (self.local / kept).write_bytes((workdir / kept).read_bytes())
        self._pool = futures.ThreadPoolExecutor(1, "logs")
        self._copying: futures.Future[None] | None = None
        self._copied: dict[pathlib.Path, str] = {}
        self._last = time.monotonic()

    def share(self, now: bool = False) -> None:
        """Copies what is new: in the background every minute, or with `now` before returning."""
        if not self._remote or not (now or time.monotonic() > self._last + _COPY_SECONDS):
            return
        if self._copying:
            self._copying.result()
        self._copying, self._last = self._pool.submit(self._copy), time.monotonic()
        if now:
            self._copying.result()

    def _copy(self) -> None:
        for file in self.local.rglob("*"):
            if file.is_file() and (stamp := paths.stamp(file)) != self._copied.get(file):
                target = self._workdir / file.relative_to(self.local).as_posix()
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(file.read_bytes())
                self._copied[file] = stamp

    def close(self) -> None:
        with self._scratch, self._pool:
            self.share(now=True)
