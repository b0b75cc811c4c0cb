"""A worker and the `bentoml serve` that started it: neither goes on without the other."""

import atexit
import os
import signal
import threading
import time
from contextlib import suppress

import psutil

from bentobelt import server_state

VARIABLE = "_BENTOBELT_SUPERVISOR"
POLL_SECONDS = 0.25
ORPHAN_SECONDS = 10  # that requests get to finish once the supervisor is gone


def supervise() -> None:
    """In `bentoml serve` itself, which would otherwise restart a worker that cannot load, for ever."""

    def stop(*_: object) -> None:
        atexit.register(os._exit, 1)  # a stop by SIGTERM would exit with 0
        atexit.register(delete_state)  # the last is run first
        signal.raise_signal(signal.SIGTERM)

    with suppress(ValueError):  # not the main thread
        signal.signal(signal.SIGUSR2, stop)
        delete_state = server_state.create()
        os.environ[VARIABLE] = str(os.getpid())


def is_expected() -> bool:
    """A supervisor started this process, though it may have gone since."""
    return VARIABLE in os.environ


def is_parent() -> bool:
    return os.environ.get(VARIABLE) == str(os.getppid())


def give_up() -> None:
    """From a worker that cannot load."""
    if is_parent():
        os.kill(os.getppid(), signal.SIGUSR2)


def follow() -> None:
    """From a worker: stop as on SIGTERM once the supervisor is gone, since a killed one cannot say so."""

    def watch() -> None:
        while is_parent():
            time.sleep(POLL_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_SECONDS)
        os._exit(1)

    if is_parent() or _was_killed():
        threading.Thread(target=watch, name="bentobelt-supervisor", daemon=True).start()


def _was_killed() -> bool:
    """While this worker was still importing."""
    if not is_expected():
        return False
    try:
        return psutil.Process(int(os.environ[VARIABLE])).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
