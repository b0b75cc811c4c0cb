"""Sharing the cores among workers that each give torch all of them. Its threads spin, so too many are far slower."""

import sys
from contextvars import ContextVar

from bentobelt import machine

busy_workers: ContextVar[int] = ContextVar("busy_workers", default=1)  # while a batch runs


class TorchThreads:
    """Only a batch gets fewer. The last bits of a result can follow their number, as they follow its batch anyway."""

    def __init__(self) -> None:
        self._cores = machine.cores()
        self._own: int | None = None  # as the user has left it, from when it is first lowered

    def fit(self) -> None:
        """On the thread that is about to run a method."""
        torch = sys.modules.get("torch")
        busy = busy_workers.get()
        if torch is None or (busy == 1 and self._own is None):
            return
        self._own = self._own or torch.get_num_threads()
        count = self._own if busy == 1 else min(self._own, max(1, self._cores // busy))
        if count != torch.get_num_threads():  # a change empties oneDNN's cache
            torch.set_num_threads(count)
