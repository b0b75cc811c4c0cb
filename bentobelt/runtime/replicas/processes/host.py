"""The program of a worker process: one replica, which takes its calls from a socket."""

import asyncio
import contextvars
import gc
import logging
import math
import os
import queue
import signal
import socket
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from logging.handlers import QueueHandler
from typing import Any, NoReturn

from opentelemetry import context, propagate

from bentobelt import machine
from bentobelt.errors import BentobeltError, brief
from bentobelt.runtime.calls import caller
from bentobelt.runtime.calls.call import BUFFERED_ITEMS, Call, Waiter, wake
from bentobelt.runtime.calls.loops import WorkLoop
from bentobelt.runtime.declaration import Method, methods
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.replicas.processes.channel import (
    ITEMS_PER_CREDIT,
    VARIABLE,
    Begin,
    Channel,
    Health,
    Kind,
    Message,
    Ready,
    Start,
)
from bentobelt.runtime.replicas.processes.pickling import Parts, dumps, loads
from bentobelt.runtime.replicas.replica import Replica
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.settings import Settings

current_call: contextvars.ContextVar["HostedCall"] = contextvars.ContextVar("hosted_call")


class HostedCall(Call):
    """Its reader is in the server's process. A stream's item has been sent when `put` returns, so it may change."""

    def __init__(self, host: "Host", number: int, method: Method, begin: Begin) -> None:
        caller.key_name.set(begin.key_name)
        if begin.trace:
            context.attach(propagate.extract(begin.trace))
        current_call.set(self)
        self.busy_workers = begin.busy_workers
        super().__init__(method, begin.args, begin.kwargs)
        self.feeds: asyncio.Queue[Any] = asyncio.Queue()
        self._host = host
        self._number = number
        self._unread = 0
        self._result: Parts = ()

    def put(self, item: Any) -> None:
        """A plain result goes with the end, which follows at once."""
        if self.method.streams:
            self.send(item)
        else:
            self._result = _pickled(item)

    def send(self, item: Any) -> None:
        """Now, even from a method that is no generator."""
        if not self._ended:
            parts = _pickled(item)
            with self._lock:
                self._unread += 1
            self._host.channel.send(Kind.ITEM, self._number, parts)

    def end(self, error: BaseException | None = None) -> None:
        """Even after `cancel`, since this tells the server that the slot is free."""
        super().end(error)
        self._host.end(self._number, error, self._result)
        self.context = contextvars.Context()  # which refers to this call, and so would keep its arguments

    def cancel(self, error: BaseException | None = None) -> None:
        super().cancel(error)
        if error:
            self._host.report()

    def credit(self) -> None:
        with self._lock:
            self._unread -= ITEMS_PER_CREDIT
            writer: Waiter | None = self._take_writer()
        wake([writer])

    def _has_room(self) -> bool:
        return self._unread < BUFFERED_ITEMS


def _pickled(item: Any) -> Parts:
    try:
        return dumps(item)
    except Exception as error:
        raise BentobeltError(f"the result cannot be sent from its worker process: {brief(error)}") from error


class Host:
    def __init__(self) -> None:
        """As soon as the process is known to be a worker."""
        # A server that is told to stop still has calls to finish. A handler, unlike SIG_IGN, is not inherited.
        signal.signal(signal.SIGTERM, lambda *_: None)
        sys.setswitchinterval(0.001)
        connection = socket.socket(fileno=int(os.environ.pop(VARIABLE)))
        connection.set_inheritable(False)
        self.channel = Channel(connection)
        self._calls: dict[int, HostedCall] = {}
        self._replica: Replica
        self._methods: Mapping[str, Method]
        self._loop: WorkLoop
        self._stuck_seconds = math.inf

    def build(self, spec: RunnerSpec, settings: Settings, thread: DeviceThread, budget: int | None = None) -> Any:
        """Returns the instance. The server does the batching, and sends a call only to a slot that is free."""
        declared = spec.methods_under(settings).items()
        self._methods = {name: replace(each, batch=None, rows=(), legacy_axes=None) for name, each in declared}
        self._loop = thread.server or thread
        self._stuck_seconds = settings.stuck_s
        self._replica = Replica(replace(spec, is_in_worker=True), 0, self._methods, thread, settings, budget)
        return self._replica.instance

    def serve(self, ready: Ready) -> None:
        """Until the server closes the replica. If the server has gone, so does this process."""
        self.channel.send(Kind.READY, parts=dumps(ready))
        try:
            while (message := self.channel.receive()).kind != Kind.CLOSE:
                contextvars.copy_context().run(self._obey, message)
                del message  # with the memory of its arguments
        except EOFError:
            os._exit(1)
        self._replica.close()

    def fail(self, error: BaseException) -> None:
        self.channel.send(Kind.FAILED, parts=dumps(error))

    def end(self, number: int, error: BaseException | None, result: Parts = ()) -> None:
        if call := self._calls.pop(number, None):
            self._replica.forget(call)
        if error:
            self.channel.send(Kind.ERROR, number, dumps(error))
        else:
            self.channel.send(Kind.END, number, result)

    def report(self) -> None:
        self.channel.send(Kind.PONG, parts=dumps(Health(self._replica.trouble, self._replica.status())))

    def _obey(self, message: Message) -> None:
        if message.kind == Kind.CALL:
            self._begin(message.number, message.parts)
        elif message.kind == Kind.PING:
            self._replica.examine(time.monotonic(), self._stuck_seconds)
            self.report()
        elif (call := self._calls.get(message.number)) is None:  # it has ended meanwhile
            pass
        elif message.kind == Kind.FEED:
            self._loop.post(call.feeds.put_nowait, loads(message.parts))
        elif message.kind == Kind.CREDIT:
            call.credit()
        elif message.kind == Kind.CANCEL:
            call.cancel()

    def _begin(self, number: int, parts: Parts) -> None:
        try:
            begin: Begin = loads(parts)
            call = HostedCall(self, number, self._methods[begin.method], begin)
            self._calls[number] = call
            self._replica.submit(begin.method, call)
        except Exception as error:
            self.end(number, error)


class _LogSender(QueueHandler):
    def __init__(self, channel: Channel) -> None:
        super().__init__(queue.SimpleQueue())
        self._channel = channel

    def enqueue(self, record: logging.LogRecord) -> None:
        self._channel.send(Kind.LOG, parts=dumps(record))


def is_worker() -> bool:
    return VARIABLE in os.environ


def leave(status: int) -> NoReturn:
    """With no wait for threads, which may be stuck or have no end. BentoML's own workers end by a signal."""
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def host_runnable(host: Host) -> NoReturn:
    try:
        start: Start = loads(host.channel.receive().parts)
        spec = replace(start.spec, methods=methods(start.spec.runnable))
        import torch

        thread = DeviceThread(torch.device(start.device), start.threads)
        with machine.seldom_collecting():
            instance = host.build(spec, start.settings, thread, start.memory_budget)
        gc.collect()
        gc.freeze()
        precision = getattr(instance, "precision", None)
        ready = Ready(machine.used_on(start.device), precision if isinstance(precision, str) else None)
    except BaseException as error:
        host.fail(error)
        leave(1)
    host.serve(ready)
    thread.stop()
    leave(0)


def main() -> None:
    """With no service to set up a log, ours goes to the server's process. The argument is its level."""
    host = Host()
    logger = logging.getLogger("bentobelt")
    logger.setLevel(int(sys.argv[1]))
    logger.addHandler(_LogSender(host.channel))
    logger.propagate = False
    host_runnable(host)
