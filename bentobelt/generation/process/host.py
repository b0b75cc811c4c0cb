"""The Runnable that steps an engine in a worker process."""

import asyncio
import math
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Literal

from bentobelt.decoding.grammar import GuideRecipe
from bentobelt.engine.messages import Output, Request
from bentobelt.generation.builder import BuiltEngine
from bentobelt.generation.process.wire import OutputRow, Stepped, row_of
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
        self._is_put_off = False  # a step, until the unsent report has been read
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
    async def add(self, number: int, request: Request, recipe: GuideRecipe | None) -> None:
        """The request comes without its guide, which is made again from the recipe."""
        async with self._command():
            if recipe:  # no step waits while it is compiled
                request = replace(request, guide=await asyncio.to_thread(self._built.prompter.guide, recipe))
            self._requests[number] = request
            self._numbers[request] = number
            self._engine.add(request)

    @method(self_scheduled=True)
    async def steer(self, number: int, action: Literal["cancel", "pause", "resume"]) -> None:
        async with self._command():
            if request := self._requests.get(number):
                getattr(self._engine, action)(request)
                if action == "cancel":
                    self._forget(request)

    @method(self_scheduled=True)
    async def reports(self) -> AsyncGenerator[Stepped, None]:
        while True:
            yield await self._unsent.get()
            if self._is_put_off:
                self._is_put_off = False
                self.wake()

    def step(self) -> float:
        """It waits only while so many reports are unread that their stream has paused."""
        if self._failure:
            raise self._failure
        if self._is_idle:
            return math.inf
        if not self._unsent.empty():
            self._is_put_off = True
            return math.inf
        report = self._engine.step()
        rows = [self._numbered(output) for output in report.outputs if output.request in self._numbers]
        rest_seconds = self._engine.seconds_until_work()
        self._is_idle = math.isinf(rest_seconds)
        self._unsent.put_nowait(Stepped(replace(report, outputs=[]), rows, rest_seconds))
        return rest_seconds

    @asynccontextmanager
    async def _command(self) -> AsyncIterator[None]:
        """Commands take effect in the order in which they came, and a step follows each."""
        async with self._in_order:
            try:
                yield
                self._is_idle = False
            except Exception as error:
                self._failure = error

    def _numbered(self, output: Output) -> tuple[int, OutputRow]:
        number = self._numbers[output.request]
        if output.finish or output.error:
            self._forget(output.request)
        return number, row_of(output)

    def _forget(self, request: Request) -> None:
        del self._requests[self._numbers.pop(request)]
