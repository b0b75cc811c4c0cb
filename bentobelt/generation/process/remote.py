"""The handle on an engine in another process."""

import asyncio
import itertools
import math
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from bentobelt.engine.messages import Output, Report, Request
from bentobelt.errors import Unavailable
from bentobelt.generation.builder import BuiltEngine
from bentobelt.generation.process.host import EngineHost
from bentobelt.generation.process.wire import Stepped
from bentobelt.loading.loader import ModelFacts
from bentobelt.lowrank import AdapterWeights
from bentobelt.runtime.calls.call import Call
from bentobelt.runtime.declaration import methods
from bentobelt.runtime.replicas.device import current_thread
from bentobelt.runtime.replicas.processes.channel import Start
from bentobelt.runtime.replicas.processes.pickling import dumps
from bentobelt.runtime.replicas.processes.spawning import plain_command
from bentobelt.runtime.replicas.processes.worker import RemoteCall, Worker
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.settings import Settings

METHODS = methods(EngineHost)


class RemoteEngine:
    """It has the methods of an `Engine`, and one thread calls them all. The process ends when this is dropped."""

    def __init__(
        self,
        build: Callable[[], BuiltEngine],
        device: torch.device,
        threads: int,
        stuck_seconds: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Returns when the engine is warm, or raises what `build` did."""
        spec = RunnerSpec(EngineHost, "engine", {"build": build}, methods={})
        start = Start(spec, Settings.model_construct(), str(device), threads)
        self.worker = Worker("the engine's process", plain_command(), dumps(start))
        weakref.finalize(self, self.worker.kill, "it was dropped")
        self._stuck_seconds = stuck_seconds
        self._clock = clock
        self._due = math.inf  # when its next step should start
        self._counter = itertools.count()
        self._requests: dict[int, Request] = {}
        self._numbers: dict[Request, int] = {}
        self._watching: asyncio.Task[None] | None = None
        self._caught_up = asyncio.Event()
        self.worker.started.result()
        self.facts: ModelFacts = self._call("facts").read()
        self.reports = self._call("reports")

    def on_news(self, wake: Callable[[], object]) -> None:
        """Have the calling replica's event loop call `wake` when `step` has something to read."""

        async def watch() -> None:
            while True:
                await self.reports.async_wait()
                self._caught_up.clear()
                wake()
                await self._caught_up.wait()

        thread = current_thread()
        assert thread is not None
        self._watching = thread.spawn(watch())

    def step(self, max_seconds: float = math.inf) -> Report | None:
        """The oldest report that is unread. Raises if the process has failed, ended or got stuck."""
        self._caught_up.set()
        if self.reports.has_news:
            return self._report(self.reports.read())
        if self._clock() > self._due + self._stuck_seconds:
            self.close()
            raise Unavailable(f"its engine has been stuck for over {self._stuck_seconds:g} s (stuck_s)")
        return None

    def seconds_until_work(self) -> float:
        """Unless there is news first."""
        if self.reports.has_news:
            return 0
        return max(0, self._due + self._stuck_seconds - self._clock())

    def add(self, request: Request) -> None:
        number = next(self._counter)
        self._requests[number] = request
        self._numbers[request] = number
        recipe = request.guide.recipe if request.guide else None
        self._send("add", number, replace(request, guide=None), recipe)

    def cancel(self, request: Request) -> None:
        if request in self._numbers:
            self._send("steer", self._forget(request), "cancel")

    def pause(self, request: Request) -> None:
        if request in self._numbers:
            self._send("steer", self._numbers[request], "pause")

    def resume(self, request: Request) -> None:
        if request in self._numbers:
            self._send("steer", self._numbers[request], "resume")

    def set_adapter(self, name: str, weights: AdapterWeights | None) -> int:
        size: int = self._call("set_adapter", name, weights).read()
        return size

    def close(self) -> None:
        """Its memory is free when this returns."""
        if self._watching:
            self._watching.cancel()
        self.worker.wait(0)

    def _send(self, command: str, *args: Any) -> None:
        self._due = min(self._due, self._clock())
        self._call(command, *args)

    def _call(self, name: str, *args: Any) -> Call:
        call = Call(METHODS[name], args, {})
        self.worker.begin(RemoteCall(name, call))
        return call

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
