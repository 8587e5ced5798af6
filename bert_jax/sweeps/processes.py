"""Each trial's process: the chip that it gets, its log, and the signals that stop it."""

import contextlib
import logging
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence

from etils import epath
from jax._src import hardware_utils

from bert_jax import paths
from bert_jax.errors import Stopped, UserError

LOG_FILE = "log.txt"

_VISIBLE = ("TPU_VISIBLE_CHIPS", "CUDA_VISIBLE_DEVICES")
_MOST_CHIPS = 64

_log = logging.getLogger(__name__)


def chip_environments(count: int) -> list[dict[str, str]]:
    """For each of so many chips, the variables that give a process that one alone."""
    named = next((os.environ[name].split(",") for name in _VISIBLE if os.environ.get(name)), [])
    gpus = len(list(pathlib.Path("/dev").glob("nvidia[0-9]*")))
    most = len(named) or hardware_utils.num_available_tpu_chips_and_device_id()[0] or gpus
    if not 1 <= count <= (most := most or _MOST_CHIPS):
        raise UserError(f"--chips is {count}. On this host it must be from 1 to {most}.")
    alone = dict.fromkeys(("TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"), "1,1,1")
    alone["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    return [alone | dict.fromkeys(_VISIBLE, named[i] if named else str(i)) for i in range(count)]


class Processes:
    """Several threads may each run one."""

    def __init__(self) -> None:
        self._received: list[int] = []
        self._running: set[subprocess.Popen[bytes]] = set()

    @contextlib.contextmanager
    def passing_signals(self) -> Iterator[None]:
        """A signal then has each trial save and end, and no further one start."""

        def pass_on(number: int, _: object) -> None:
            self._received.append(number)
            for process in list(self._running):
                process.terminate()

        stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        before = {number: signal.signal(number, pass_on) for number in stops}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        self._raise_if_stopped()

    def run(
        self, folder: epath.Path, arguments: Sequence[str], title: str, chip: Mapping[str, str]
    ) -> str:
        """Gives the last words of a trial that failed."""
        self._raise_if_stopped()
        _log.info("%s: running", title)
        command = [sys.executable, "-m", "bert_jax.main", f"--workdir={folder}", *arguments]
        alone = {**os.environ, **chip, "BERT_JAX_DISTRIBUTED": "0"}
        with tempfile.TemporaryFile() as log:
            # Apart from the terminal, it gets one signal for Ctrl-C, from here, and not two.
            process = subprocess.Popen(
                command, stdout=log, stderr=log, env=alone, start_new_session=True
            )
            self._running.add(process)
            if self._received:  # While it started.
                process.terminate()
            status = process.wait()
            self._running.remove(process)
            log.seek(0)
            text = log.read().decode(errors="replace")
        paths.write_text(folder / LOG_FILE, text)
        if status == 128 + signal.SIGTERM:
            self._received.append(signal.SIGTERM)
        self._raise_if_stopped()
        errors = [line for line in text.splitlines() if line.startswith("error: ")]
        return [f"exit status {status}", *errors][-1].removeprefix("error: ") if status else ""

    def _raise_if_stopped(self) -> None:
        if self._received:
            raise Stopped("The sweep has stopped. Run it again to go on.", self._received[0])
