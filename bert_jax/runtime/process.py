"""Every setting that applies to the whole process. Nothing else in the package makes one.

`main`, the subcommands and `bert_jax.run` call `tune`. `load` and `import bert_jax` change nothing.
"""

import atexit
import contextlib
import csv
import ctypes
import functools
import gc
import logging
import os
import pathlib
import platform
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from bert_jax import paths

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From malloc.h.
_LONG_COMPILATION_SECONDS = 0.3


def tune(join_hosts: Callable[[], None] | None = None) -> None:
    """See `bert_jax.tune_process`. Call it before the first use of a device.

    A run passes `hosts.start`, which has to come between the settings.
    """
    import jax

    from bert_jax.runtime import hosts

    # XLA leaves half of AVX-512's width unused unless it is told otherwise.
    flags = os.environ.get("XLA_FLAGS", "").strip()
    if "prefer_vector_width" not in flags and flags[:1] in ("", "-"):  # Or it names a file.
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_prefer_vector_width=512".strip()

    # On a CPU, XLA allocates its scratch memory anew for every step, and glibc gives large blocks
    # back to the kernel, so a third of a small step goes to page faults. glibc can keep them only
    # for the main thread, which therefore runs the steps. Accelerators are not affected.
    if keep_memory := "JAX_CPU_ENABLE_ASYNC_DISPATCH" not in os.environ:
        jax.config.update("jax_cpu_enable_async_dispatch", False)
    if join_hosts:
        if not jax.distributed.is_initialized():
            jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
        join_hosts()
        if not hosts.is_first():
            logging.getLogger("bert_jax").setLevel(logging.ERROR)
    if keep_memory and jax.default_backend() == "cpu" and platform.libc_ver()[0] == "glibc":
        _keep_freed_memory()

    # Only one host writes to the cache. In a folder of its own, it alone would skip a compilation
    # that GPU hosts take part in together.
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        home = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "bert_jax" / "xla"))
    # JAX hands that folder on to XLA's autotuner for GPUs, which cannot open a bucket.
    if paths.is_remote(jax.config.values["jax_compilation_cache_dir"] or ""):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@functools.cache
def _keep_freed_memory() -> None:
    import jax

    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)

    # What the compiler has freed is in pieces that are too small for a step's scratch memory.
    def give_back(event: str, duration_secs: float, **_: Any) -> None:
        if event.endswith("backend_compile_duration") and duration_secs > _LONG_COMPILATION_SECONDS:
            libc.malloc_trim(0)

    jax.monitoring.register_event_duration_secs_listener(give_back)


@functools.cache
def collect_garbage_rarely() -> None:
    """For a command. Imports and tracing make many objects that stay, and at exit all are freed.

    Looking for cycles among them takes a fifth of a first prediction.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def leave_accelerators_alone() -> None:
    """For a subcommand that needs JAX and no device: a TPU serves one process at a time."""
    import jax

    jax.config.update("jax_platforms", "cpu")


def allow_long_csv_fields(characters: int) -> None:
    """The csv module has one limit for all its readers. A higher one is left as it is."""
    csv.field_size_limit(max(characters, csv.field_size_limit()))


def tokenize_on_one_core() -> None:
    """For one of several worker processes."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def tpu_compiler_without_a_tpu() -> Any:
    """Use libtpu inside this, or it asks Google's metadata server where it is."""
    return _environment(
        TPU_SKIP_MDS_QUERY="1",
        TPU_WORKER_HOSTNAMES="localhost",
        TPU_ACCELERATOR_TYPE=os.environ.get("TPU_ACCELERATOR_TYPE", "v5litepod-16"),
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",  # No chip is opened.
    )


@functools.cache
def import_tensorflow() -> Any:
    """It takes seconds, so it is imported only where it is needed."""
    quiet = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPP_MIN_LOG_LEVEL": "1"}
    # It would import Keras too, which takes as long again. `tf.keras` still does, when it is used.
    hidden = sys.modules.setdefault("keras", None) is None  # type: ignore[arg-type]
    try:
        with _environment(**{k: v for k, v in quiet.items() if k not in os.environ}):
            import tensorflow as tf
    finally:
        if hidden:
            del sys.modules["keras"]
    return tf


@functools.cache
def tensorflow() -> Any:
    """TensorFlow for running tf.data, kept off the GPUs."""
    tf = import_tensorflow()
    # Looking for GPUs prints CUDA errors on a machine that has none, whatever the log level.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        tf.config.set_visible_devices([], "GPU")
    except RuntimeError:
        pass  # The user's own TensorFlow code has already claimed the devices.
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    return tf


@contextlib.contextmanager
def sigterm_as_exit() -> Iterator[None]:
    """So that unfinished files are removed. A program's own handler stays."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ignore_warnings_of(module: str) -> None:
    """For a library that warns from inside a generator, where no block can hold it."""
    warnings.filterwarnings("ignore", module=module)


@contextlib.contextmanager
def quiet_logger(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextlib.contextmanager
def _environment(**variables: str) -> Iterator[None]:
    """Afterwards it is as it was, also where an import inside has set variables of its own."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
