"""The program of an engine's process. It lives as long as its socket is open, and no longer."""

import gc
import logging
import math
import os
import queue
import signal
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection

from bentobelt import machine
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import StartupError
from bentobelt.generation.blueprint import BuiltEngine
from bentobelt.generation.process.wire import AdapterSet, Add, Command, SetAdapter, Start, Stepped, row_of, sendable
from bentobelt.runtime.device import claim_device


class _LogSender(QueueHandler):
    def __init__(self, host: "Host") -> None:
        super().__init__(queue.SimpleQueue())
        self._host = host

    def enqueue(self, record: logging.LogRecord) -> None:
        self._host.send(record)


class Host:
    """One thread steps the engine. Another reads commands, and compiles their grammars, so that no step waits."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._sending = threading.Lock()
        self._built: Future[BuiltEngine] = Future()
        self._commands: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self._requests: dict[int, Request] = {}
        self._numbers: dict[Request, int] = {}

    def run(self, start: Start) -> None:
        threading.Thread(target=self._read_commands, name="bentobelt-commands", daemon=True).start()
        claim_device(start.device, start.threads)
        with machine.seldom_collecting():
            built = start.build()
        gc.collect()
        gc.freeze()
        self._built.set_result(built)
        self.send(built.facts)
        rest_seconds = math.inf
        while True:
            self._obey_commands(rest_seconds)
            rest_seconds = self._step()

    def send(self, message: object) -> None:
        with self._sending, suppress(OSError):  # the other thread sees the socket's end too
            self._connection.send(message)

    def _read_commands(self) -> None:
        try:
            while True:
                self._commands.put(self._with_guide(self._connection.recv()))
        except (EOFError, OSError):
            os._exit(0)
        except Exception as error:
            self.send(sendable(error))
            os._exit(1)

    def _with_guide(self, command: Command) -> Command:
        if not isinstance(command, Add) or command.recipe is None:
            return command
        guide = self._built.result().prompter.guide(command.recipe)
        return replace(command, request=replace(command.request, guide=guide))

    def _obey_commands(self, rest_seconds: float) -> None:
        """Waits that long for the first. Those that come while the rest are obeyed wait for the next step."""
        with suppress(queue.Empty):
            self._obey(self._commands.get(timeout=None if math.isinf(rest_seconds) else rest_seconds))
        for _ in range(self._commands.qsize()):
            self._obey(self._commands.get())

    def _obey(self, command: Command) -> None:
        engine = self._built.result().engine
        if isinstance(command, Add):
            self._requests[command.number] = command.request
            self._numbers[command.request] = command.number
            engine.add(command.request)
        elif isinstance(command, SetAdapter):
            try:
                self.send(AdapterSet(engine.set_adapter(command.name, command.weights)))
            except StartupError as refusal:
                self.send(AdapterSet(refusal))
        elif request := self._requests.get(command.number):
            getattr(engine, command.action)(request)
            if command.action == "cancel":
                self._forget(request)

    def _step(self) -> float:
        engine = self._built.result().engine
        report = engine.step()
        rows = [self._numbered(output) for output in report.outputs if output.request in self._numbers]
        rest_seconds = engine.seconds_until_work()
        self.send(Stepped(replace(report, outputs=[]), rows, rest_seconds))
        return rest_seconds

    def _numbered(self, output: Output) -> tuple[int, tuple[object, ...]]:
        number = self._numbers[output.request]
        if output.error:
            output.error = sendable(output.error)
        if output.finish or output.error:
            self._forget(output.request)
        return number, row_of(output)

    def _forget(self, request: Request) -> None:
        del self._requests[self._numbers.pop(request)]


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a server that is told to stop still drains its requests
    sys.setswitchinterval(0.001)
    connection = Connection(int(sys.argv[1]))
    host = Host(connection)
    try:
        start: Start = connection.recv()
        logger = logging.getLogger("bentobelt")
        logger.setLevel(start.log_level)
        logger.addHandler(_LogSender(host))
        logger.propagate = False
        host.run(start)
    except Exception as error:
        host.send(sendable(error))
        os._exit(1)
