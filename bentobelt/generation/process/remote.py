"""The handle on an engine in another process."""

import asyncio
import itertools
import logging
import math
import multiprocessing
import subprocess
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from bentobelt.engine.messages import Output, Report, Request
from bentobelt.errors import Unavailable
from bentobelt.generation.blueprint import BuiltEngine
from bentobelt.generation.process.wire import AdapterSet, Add, Command, SetAdapter, Start, Steer, Stepped
from bentobelt.lowrank import AdapterWeights
from bentobelt.machine import child_environment
from bentobelt.models.loading import ModelFacts

# Not by `multiprocessing`, which would run the caller's own script again.
PROGRAM = "from bentobelt.generation.process.host import main; main()"


class RemoteEngine:
    """It has the methods of an `Engine`, and one thread calls them all. The process ends when this is dropped.

    That process steps by itself, and waits only if more of its reports are unread than the socket holds.
    """

    def __init__(
        self,
        build: Callable[[], BuiltEngine],
        device: torch.device,
        threads: int,
        stuck_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Returns when the engine is warm, or raises what `build` did."""
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = _spawn(theirs)
        self._kill = weakref.finalize(self, _kill, self.process)
        self._stuck_seconds = stuck_seconds
        self._clock = clock
        self._due = math.inf  # when its next step should start
        self._counter = itertools.count()
        self._requests: dict[int, Request] = {}
        self._numbers: dict[Request, int] = {}
        self._unread: deque[Stepped] = deque()  # that came while an answer was waited for
        self._loop: asyncio.AbstractEventLoop | None = None
        self._connection.send(Start(build, device, threads, logging.getLogger("bentobelt").getEffectiveLevel()))
        facts = None
        while facts is None:
            facts = self._receive()
        self.facts: ModelFacts = facts

    def on_news(self, wake: Callable[[], object]) -> None:
        """Have this thread's event loop call `wake` while `step` has something to read."""
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._connection.fileno(), wake)

    def step(self) -> Report | None:
        """The oldest report that is unread. Raises if the process has failed, ended or got stuck."""
        if self._unread:
            return self._report(self._unread.popleft())
        while self._connection.poll():
            if stepped := self._receive():
                return self._report(stepped)
        if self._clock() > self._due + self._stuck_seconds:
            raise self._ended(Unavailable(f"its engine has been stuck for over {self._stuck_seconds:g} s (stuck_s)"))
        return None

    def seconds_until_work(self) -> float:
        """Unless there is news first."""
        if self._unread:
            return 0
        return max(0, self._due + self._stuck_seconds - self._clock())

    def add(self, request: Request) -> None:
        number = next(self._counter)
        self._requests[number] = request
        self._numbers[request] = number
        recipe = request.guide.recipe if request.guide else None
        self._send(Add(number, replace(request, guide=None), recipe))

    def cancel(self, request: Request) -> None:
        if request in self._numbers:
            self._send(Steer(self._forget(request), "cancel"))

    def pause(self, request: Request) -> None:
        if request in self._numbers:
            self._send(Steer(self._numbers[request], "pause"))

    def resume(self, request: Request) -> None:
        if request in self._numbers:
            self._send(Steer(self._numbers[request], "resume"))

    def set_adapter(self, name: str, weights: AdapterWeights | None) -> int:
        self._send(SetAdapter(name, weights))
        while not isinstance(message := self._receive(), AdapterSet):
            if message:
                self._unread.append(message)
        if isinstance(message.outcome, Exception):
            raise message.outcome
        return message.outcome

    def close(self) -> None:
        """Its memory is free when this returns."""
        self._ended(Unavailable("it was closed"))

    def _send(self, command: Command) -> None:
        self._due = min(self._due, self._clock())
        with suppress(OSError):  # `step` finds that it has ended
            self._connection.send(command)

    def _receive(self) -> Any:
        """None for a line of its log."""
        try:
            message = self._connection.recv()
        except (EOFError, OSError):
            status = self.process.wait()
            raise self._ended(Unavailable(f"the engine's process has ended, with the status {status}")) from None
        if isinstance(message, Exception):
            raise self._ended(message)
        if isinstance(message, logging.LogRecord):
            logging.getLogger(message.name).handle(message)
            return None
        return message

    def _report(self, stepped: Stepped) -> Report:
        self._due = self._clock() + stepped.rest_seconds
        report = stepped.report
        for number, row in stepped.rows:
            if request := self._requests.get(number):  # or it was cancelled meanwhile
                output = Output(request, *row)
                report.outputs.append(output)
                if output.finish or output.error:
                    self._forget(request)
        return report

    def _forget(self, request: Request) -> int:
        number = self._numbers.pop(request)
        del self._requests[number]
        return number

    def _ended(self, error: Exception) -> Exception:
        if self._loop:
            self._loop.remove_reader(self._connection.fileno())
            self._loop = None
        self._kill()
        return error


def _spawn(connection: Connection) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C reaches only the server."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", PROGRAM, str(connection.fileno())],
        stdin=subprocess.DEVNULL,
        pass_fds=[connection.fileno()],
        env=child_environment(),
        start_new_session=True,
    )


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # a hung driver can hold a process that was killed
        process.wait(timeout=5)
