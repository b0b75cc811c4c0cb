"""A Runnable that calls another with `run` or `stream`, and so blocks its own thread."""

import threading
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from contextvars import ContextVar

from bentobelt.errors import BentobeltError
from bentobelt.runtime.calls.call import Call
from bentobelt.runtime.calls.loops import WorkLoop
from bentobelt.runtime.replicas.device import current_thread

# The threads that wait for the call in which this context is, each with the call that it has made.
_callers: ContextVar[Mapping[WorkLoop, Call] | None] = ContextVar("callers", default=None)
_lock = threading.Lock()
_needs: dict[WorkLoop, Set[WorkLoop]] = {}  # of each thread that is blocked now, those of which it waits for any


def check_not_circular(name: str, threads: Set[WorkLoop]) -> None:
    """For any call that is about to be made, and that these threads could run."""
    callers = _callers.get()
    if callers and threads and all(each in callers and not callers[each].has_ended for each in threads):
        raise _deadlock(name)


def note_caller(call: Call) -> None:
    """Before it is submitted by a caller that will block."""
    if thread := current_thread():
        call.context.run(_callers.set, {**(_callers.get() or {}), thread: call})


@contextmanager
def waiting_for(name: str, threads: Set[WorkLoop] = frozenset()) -> Iterator[None]:
    """A replica's thread releases the device lock meanwhile. Raises if it would wait for ever."""
    thread = current_thread()
    if thread is None:
        yield
        return
    try:
        with _lock:
            _needs[thread] = threads
            if _is_deadlocked(thread):
                del _needs[thread]  # at once, so that it alone is refused
                raise _deadlock(name)
        with thread.stepping_aside():
            yield
    finally:
        with _lock:
            _needs.pop(thread, None)


def _is_deadlocked(thread: WorkLoop) -> bool:
    """Whether all the threads that it waits for, directly or not, wait for each other."""
    reached = [thread]
    for each in reached:
        if not _needs.get(each):
            return False
        reached += [other for other in _needs[each] if other not in reached]
    return True


def _deadlock(name: str) -> BentobeltError:
    return BentobeltError(
        f"{name} would wait for ever, since its thread is waiting for this very call: make the calling method "
        "async and use async_run, or call a Runnable's own methods directly on self"
    )
