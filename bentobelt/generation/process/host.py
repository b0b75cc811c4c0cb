"""The Runnable that steps an engine in a worker process."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from bentobelt.engine.messages import Output, Request
from bentobelt.generation.builder import BuiltEngine
from bentobelt.generation.process.wire import Add, OutputRow, Steer, Stepped, row_of
from bentobelt.loading.loader import ModelFacts
from bentobelt.lowrank import AdapterWeights
from bentobelt.runtime.runnable import Runnable, method


class EngineHost(Runnable):
    def __init__(self, build: Callable[[], BuiltEngine]) -> None:
        self._built = build()
        self._engine = self._built.engine
        self._requests: dict[int, Request] = {}
        self._numbers: dict[Request, int] = {}
        self._in_order = asyncio.Lock()
        self._unsent: asyncio.Queue[Stepped] = asyncio.Queue()
        self._is_idle = True  # until the next command
        self._is_held = False  # a step has been put off for their sake
        self._failure: Exception | None = None  # of a command, whose sender does not wait for it

    @method
    def facts(self) -> ModelFacts:
        return self._built.facts

    @method(self_scheduled=True)
    async def set_adapter(self, name: str, weights: AdapterWeights | None) -> int:
        async with self._in_order:
            self._is_idle = False
            return self._engine.set_adapter(name, weights)

    @method(self_scheduled=True)
    async def obey(self, command: Add | Steer) -> None:
        async with self._in_order:
            try:
                if isinstance(command, Add):
                    await self._add(command)
                else:
                    self._steer(command)
                self._is_idle = False
            except Exception as error:
                self._failure = error

    @method(self_scheduled=True)
    async def reports(self) -> AsyncGenerator[Stepped, None]:
        while True:
            yield await self._unsent.get()
            if self._is_held:
                self._is_held = False
                self.wake()

    def step(self) -> float:
        """It waits only while so many reports are unread that their stream has paused."""
        if self._failure:
            raise self._failure
        if self._is_idle:
            return math.inf
        if not self._unsent.empty():
            self._is_held = True
            return math.inf
        report = self._engine.step()
        rows = [self._numbered(output) for output in report.outputs if output.request in self._numbers]
        rest_seconds = self._engine.seconds_until_work()
        self._is_idle = math.isinf(rest_seconds)
        self._unsent.put_nowait(Stepped(replace(report, outputs=[]), rows, rest_seconds))
        return rest_seconds

    async def _add(self, command: Add) -> None:
        request = command.request
        if command.recipe:  # no step waits while it is compiled
            request = replace(request, guide=await asyncio.to_thread(self._built.prompter.guide, command.recipe))
        self._requests[command.number] = request
        self._numbers[request] = command.number
        self._engine.add(request)

    def _steer(self, command: Steer) -> None:
        if request := self._requests.get(command.number):
            getattr(self._engine, command.action)(request)
            if command.action == "cancel":
                self._forget(request)

    def _numbered(self, output: Output) -> tuple[int, OutputRow]:
        number = self._numbers[output.request]
        if output.finish or output.error:
            self._forget(output.request)
        return number, row_of(output)

    def _forget(self, request: Request) -> None:
        del self._requests[self._numbers.pop(request)]
