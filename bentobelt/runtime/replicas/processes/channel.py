"""The socket between the server's process and a worker, and the messages on it."""

import socket
import struct
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import Any, NamedTuple

from bentobelt.runtime.replicas.processes.pickling import Parts
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.settings import Settings

VARIABLE = "_BENTOBELT_WORKER_SOCKET"  # in a worker, the descriptor of its end
HEAD = struct.Struct("<BQI")  # a message's kind, its call's number, and how many parts it has
MAX_BUFFERS = 512  # in one system call
ITEMS_PER_CREDIT = 16


class Kind(IntEnum):
    # To a worker
    START = auto()  # a Start, or None where the service says what to build
    CALL = auto()  # a Begin
    FEED = auto()  # further input for a call
    CREDIT = auto()  # the caller has read ITEMS_PER_CREDIT more
    CANCEL = auto()
    PING = auto()
    CLOSE = auto()
    # From it
    READY = auto()  # a Ready
    FAILED = auto()  # the exception for which it could not start
    ITEM = auto()
    END = auto()  # the call's work has stopped. With its result, unless it is a stream
    ERROR = auto()  # or with its exception
    PONG = auto()  # a Health
    LOG = auto()


class Message(NamedTuple):
    """Its parts are unpickled apart, so that a value which cannot be fails only its own call."""

    kind: Kind
    number: int
    parts: Parts


@dataclass(frozen=True)
class Start:
    spec: RunnerSpec  # without its methods, which the worker finds in its class
    settings: Settings
    device: str
    threads: int
    memory_budget: int | None = None


class Ready(NamedTuple):
    used_bytes: int = 0
    precision: str | None = None
    has_torch: bool = False  # with threads on all the cores, which spin for a while after each call


class Begin(NamedTuple):
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    key_name: str
    trace: dict[str, str]  # as OpenTelemetry writes it into headers
    busy_workers: int  # with this one


class Health(NamedTuple):
    trouble: str | None
    rows: list[dict[str, Any]]  # of its status


class Channel:
    """One thread receives. A side either `send`s or `post`s, from any thread. Both are silent if the other has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._incoming = connection.makefile("rb")
        self._unsent: deque[memoryview] = deque()
        self._sending = threading.Lock()

    def receive(self) -> Message:
        """Raises EOFError once the other side has gone."""
        kind, number, count = HEAD.unpack(self._read(HEAD.size))
        sizes = struct.unpack(f"<{count}Q", self._read(8 * count))
        return Message(Kind(kind), number, [self._read(size) for size in sizes])

    def send(self, kind: Kind, number: int = 0, parts: Parts = ()) -> None:
        """Returns when the parts may be changed."""
        with self._sending:
            self._unsent += _framed(kind, number, parts)
            self._write(flags=0)

    def post(self, kind: Kind, number: int = 0, parts: Parts = ()) -> None:
        """Returns at once. What the socket has no room for is left to a thread."""
        self._unsent += _framed(kind, number, parts)
        self._flush()

    def hang_up(self) -> None:
        """The receiver gets what has arrived, and then the end."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._incoming.close()
        self._socket.close()

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        with suppress(OSError):
            if self._incoming.readinto(buffer) == size:
                return buffer
        raise EOFError

    def _flush(self) -> None:
        """Whoever holds the lock writes for all. Nobody waits for it, since the collector can post at any moment."""
        while self._unsent and self._sending.acquire(blocking=False):
            try:
                self._write(socket.MSG_DONTWAIT)
            except BlockingIOError:
                threading.Thread(target=self._write_rest, name="bentobelt-sending", daemon=True).start()
                return
            self._sending.release()

    def _write_rest(self) -> None:
        self._write(flags=0)
        self._sending.release()
        self._flush()

    def _write(self, flags: int) -> None:
        unsent = self._unsent
        while unsent:
            try:
                sent = self._socket.sendmsg([unsent[i] for i in range(min(len(unsent), MAX_BUFFERS))], [], flags)
            except BlockingIOError:
                raise
            except OSError:
                unsent.clear()
                return
            while unsent and sent >= len(unsent[0]):
                sent -= len(unsent.popleft())
            if sent:
                unsent[0] = unsent[0][sent:]


def _framed(kind: Kind, number: int, parts: Parts) -> list[memoryview]:
    head = HEAD.pack(kind, number, len(parts)) + struct.pack(f"<{len(parts)}Q", *map(len, parts))
    return [memoryview(each) for each in (head, *parts)]
