"""One worker process, as its server sees it."""

import functools
import itertools
import logging
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from opentelemetry import propagate

from bentobelt.errors import BentobeltError, StartupError, WorkerLost, brief
from bentobelt.runtime.calls import caller
from bentobelt.runtime.calls.call import Call, Waiter, wake
from bentobelt.runtime.calls.loops import Command
from bentobelt.runtime.replicas.processes import spawning
from bentobelt.runtime.replicas.processes.channel import ITEMS_PER_CREDIT, Begin, Channel, Health, Kind, Message, Ready
from bentobelt.runtime.replicas.processes.pickling import Parts, dumps, loads

KILL_SECONDS = 5  # a hung driver can hold a process that was killed

_numbers = itertools.count(1)


class RemoteCall:
    """Made in the caller's context. It raises what pickling the arguments does."""

    def __init__(self, method_name: str, call: Call, busy_workers: int = 1) -> None:
        trace: dict[str, str] = {}
        propagate.inject(trace)
        self.number = next(_numbers)
        self.call = call
        self.parts = dumps(Begin(method_name, call.args, call.kwargs, caller.key_name.get(), trace, busy_workers))
        self.on_item: Callable[[], object] | None = None
        self.on_end: Callable[[], object] | None = None  # when its work has stopped, before its caller is told


class Worker:
    """`started` gives a Ready, or why there is none. `ended` gives the cause, once the process is gone."""

    def __init__(self, name: str, command: Command, start: Parts) -> None:
        self.name = name
        self.process: subprocess.Popen[bytes] | None = None
        self.started: Future[Ready] = Future()
        self.ended: Future[str] = Future()
        self.rows: list[dict[str, Any]] = []  # of its status, as of the last ping
        self._calls: dict[int, RemoteCall] = {}
        self._cause: str | None = None  # of its end, from when that is known
        self._must_die = False
        self._pinged_at: float | None = None  # while it owes an answer
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        self._channel.post(Kind.START, parts=start)
        self._reader = threading.Thread(target=self._read, name="bentobelt-worker-reader", daemon=True)
        threading.Thread(target=self._keep, args=(command, theirs), name="bentobelt-worker", daemon=True).start()

    @property
    def is_up(self) -> bool:
        return self._cause is None and self.started.done() and not self.started.exception()

    def begin(self, remote: RemoteCall) -> None:
        """From any thread. Cancelling the call is left to whoever has queued it."""
        self._calls[remote.number] = remote
        if self.ended.done():
            self._end(remote.number, self._lost())
            return
        remote.call.on_read = functools.partial(self._count_read, remote.number, itertools.count(1))
        self._channel.post(Kind.CALL, remote.number, remote.parts)
        remote.parts = ()

    def feed(self, remote: RemoteCall, parts: Parts) -> None:
        self._channel.post(Kind.FEED, remote.number, parts)

    def cancel(self, remote: RemoteCall) -> None:
        self._channel.post(Kind.CANCEL, remote.number)

    def examine(self, now: float, stuck_seconds: float) -> None:
        """It is killed if it has not answered for that long, or answers that its replica is stuck or dead."""
        pinged_at = self._pinged_at
        if self.is_up and pinged_at is None:
            self._pinged_at = now
            self._channel.post(Kind.PING)
        elif pinged_at is not None and now - pinged_at > stuck_seconds:
            self.kill(f"it has been stuck for over {stuck_seconds:g} s (stuck_s)")

    def ask_to_close(self) -> None:
        """It runs its shutdown hooks and exits. One that is still starting is killed."""
        if self.is_up:
            self._cause = "it was closed"
            self._channel.post(Kind.CLOSE)
        else:
            self.kill("it was closed")

    def kill(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._must_die = True
        if process := self.process:
            process.kill()

    def wait(self, seconds: float) -> None:
        """For its end. After that long it is killed. Its memory is free when this returns."""
        with suppress(TimeoutError):
            self.ended.result(min(seconds, threading.TIMEOUT_MAX))
        self.kill("it was closed")
        with suppress(TimeoutError):
            self.ended.result(KILL_SECONDS)

    def _count_read(self, number: int, reads: Iterator[int]) -> None:
        if next(reads) % ITEMS_PER_CREDIT == 0:
            self._channel.post(Kind.CREDIT, number)

    def _keep(self, command: Command, theirs: socket.socket) -> None:
        """The socket's end cannot tell of the worker's, since a process that it has forked may hold it open."""
        try:
            with theirs:
                self.process = spawning.spawn(command, theirs)
        except OSError as error:
            self._cause = f"it could not be started: {error}"
        else:
            if self._must_die:
                self.process.kill()
            self._reader.start()
            status = self.process.wait()
            self._cause = self._cause or f"it has ended, with the status {status}"
            spawning.kill_group(self.process)
            self._channel.hang_up()
            self._reader.join()
        self._channel.close()
        if not self.started.done():
            self.started.set_exception(StartupError(f"{self.name} did not start: {self._cause}"))
        self.ended.set_result(self._cause)
        for number in list(self._calls):
            self._end(number, self._lost())

    def _read(self) -> None:
        try:
            while True:
                self._obey(self._channel.receive())
        except EOFError:
            pass
        except Exception as error:
            self.kill(f"its message could not be read: {brief(error)}")

    def _obey(self, message: Message) -> None:
        if message.kind == Kind.ITEM:
            wake([self._put(message.number, message.parts)])
        elif message.kind == Kind.END:
            reader = self._put(message.number, message.parts) if message.parts else None
            self._end(message.number, None)
            wake([reader])
        elif message.kind == Kind.ERROR:
            self._end(message.number, _error_in(message.parts))
        elif message.kind == Kind.PONG:
            self._note(loads(message.parts))
        elif message.kind == Kind.LOG:
            record = loads(message.parts)
            logging.getLogger(record.name).handle(record)
        elif message.kind == Kind.READY:
            self.started.set_result(loads(message.parts))
        elif message.kind == Kind.FAILED:
            self.started.set_exception(_error_in(message.parts))
            self.kill("it could not start")

    def _note(self, health: Health) -> None:
        self._pinged_at = None
        self.rows = health.rows
        if health.trouble and not self._cause:
            self.kill(health.trouble)

    def _put(self, number: int, parts: Parts) -> Waiter | None:
        remote = self._calls[number]
        try:
            item = loads(parts)
        except Exception as error:
            remote.call.cancel(_unreadable(error))
            return None
        if remote.on_item:
            remote.on_item()
        return remote.call.put(item)

    def _end(self, number: int, error: BaseException | None) -> None:
        if remote := self._calls.pop(number, None):
            if remote.on_end:
                remote.on_end()
            wake([remote.call.end(error)])

    def _lost(self) -> WorkerLost:
        return WorkerLost(f"{self.name} was lost with this call: {self._cause}")


def _error_in(parts: Parts) -> BaseException:
    try:
        error: BaseException = loads(parts)
    except Exception as failure:
        return _unreadable(failure)
    return error


def _unreadable(error: Exception) -> BentobeltError:
    return BentobeltError(f"what the worker process has sent cannot be unpickled: {brief(error)}")
