"""Threads that run a program together, without the GIL from its first operation to its last.

Tasks are numbered by a counter that only grows. Threads claim those of the open operation, and whoever
finishes the last one opens the next. No thread is ever waited for unless it holds a task, so a core that
the event loop has taken costs its share and no more. Between programs, followers sleep on a pipe.
"""

import functools
import os
import threading
import weakref
from contextlib import suppress

import numpy as np
from numba import types
from numpy.typing import NDArray

from bentobelt.kernels.cpu import records, tasks
from bentobelt.kernels.cpu.compiling import Entry, call_entry, entries
from bentobelt.kernels.cpu.isa import kernel
from bentobelt.kernels.cpu.records import OP_BYTES, op_at
from bentobelt.kernels.cpu.scalars import atomic_add, atomic_load, atomic_replace, longs, pause

# Byte offsets of the int64s on the board that the threads share. What is written often has a cache line of its own.
CLAIMED = 0  # tasks that have been claimed, ever
FINISHED = 128  # and finished
OPENED = 256  # and opened
FIRST_TASK = 264  # the number of the open operation's first task
OPERATION = 272  # the open operation's address
RUNNING = 280
THREADS = 288
PIPE_READ = 296
PIPE_WRITE = 304
DISMISSED = 312
UNKNOWN_CODE = 320  # of an operation that `tasks` has no branch for
OTHER_HALF = 328  # the address of `tasks.run_on_sequences`
PIPE_BUFFER = 384  # from here on, the bytes that go through the pipe, whose values mean nothing
WORD_BYTES = 8

LEADER = 0  # the thread that calls `ThreadPool.run`
SPINS = 2000  # about 50 µs, after which a thread that has nothing to do offers its core
NAP_MICROSECONDS = 20

_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))


@kernel
def _run_tasks(board: int, address: int, first: int, last: int, thread: int) -> None:
    op = op_at(address)
    scratch = op.scratch + thread * op.scratch_stride
    if not tasks.run_on_rows(op, first, last, scratch):
        call_entry(longs(board + OTHER_HALF)[0], scratch, (address, first, last, scratch, board + UNKNOWN_CODE))


@kernel
def _open(board: int, address: int) -> None:
    """Open the first operation from `address` on that has tasks, or end the program."""
    while op_at(address).code != records.END:
        count = tasks.count(op_at(address))
        if count:
            longs(board + OPERATION)[0] = address
            longs(board + FIRST_TASK)[0] = atomic_load(board + OPENED)
            atomic_add(board + OPENED, count)
            return
        address += OP_BYTES
    atomic_add(board + RUNNING, -1)


def _work(board: int, thread: int, ops: int) -> None:
    """The leader starts the program at `ops`, and returns when it ends. Followers return when dismissed."""
    threads = longs(board + THREADS)[0]
    if thread == LEADER and ops:
        atomic_add(board + RUNNING, 1)
        _open(board, ops)
        _write(longs(board + PIPE_WRITE)[0], board + PIPE_BUFFER, threads - 1)  # a byte wakes a follower
    idle = 0
    while True:
        first = atomic_load(board + CLAIMED)
        limit = atomic_load(board + OPENED)
        if first < limit:
            last = first + max(1, (limit - first) // (2 * threads))  # long segments first, single tasks last
            if atomic_replace(board + CLAIMED, first, last):
                address = longs(board + OPERATION)[0]
                offset = longs(board + FIRST_TASK)[0]
                _run_tasks(board, address, first - offset, last - offset, thread)
                if atomic_add(board + FINISHED, last - first) == limit:
                    _open(board, address + OP_BYTES)
                idle = 0
        elif not atomic_load(board + RUNNING):
            if thread == LEADER or atomic_load(board + DISMISSED):
                return
            _read(longs(board + PIPE_READ)[0], board + PIPE_BUFFER, 1)
            idle = 0
        elif idle < SPINS:
            idle += 1
            pause()
        else:
            _usleep(NAP_MICROSECONDS)


@functools.cache
def compiled() -> list[Entry]:
    return entries(_work, tasks.run_on_sequences)


def _follow(work: Entry, board: NDArray[np.int64], thread: int) -> None:
    work(board.ctypes.data, thread, 0)


def _dismiss(board: NDArray[np.int64], followers: list[threading.Thread], reading: int, writing: int) -> None:
    """Closing the pipe would wake nobody while a forked child has a copy of it."""
    board[DISMISSED // WORD_BYTES] = 1
    with suppress(BlockingIOError):  # it is full, which wakes them just as well
        os.write(writing, bytes(len(followers)))
    os.close(writing)
    with suppress(RuntimeError):
        for follower in followers:
            follower.join()
        os.close(reading)


class ThreadPool:
    """The calling thread and `threads - 1` followers, which end when the pool is collected. One caller at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self._board = np.zeros(PIPE_BUFFER // WORD_BYTES + threads, np.int64)
        self._board[THREADS // WORD_BYTES] = threads
        self._board[PIPE_READ // WORD_BYTES] = reading
        self._board[PIPE_WRITE // WORD_BYTES] = writing
        self._address = self._board.ctypes.data
        self._work, other_half = compiled()
        self._board[OTHER_HALF // WORD_BYTES] = other_half.address
        follow = functools.partial(_follow, self._work, self._board)
        followers = [
            threading.Thread(target=follow, args=(thread,), name="bentobelt-kernels", daemon=True)
            for thread in range(1, threads)
        ]
        for follower in followers:
            follower.start()
        dismissal = weakref.finalize(self, _dismiss, self._board, followers, reading, writing)
        dismissal.atexit = False

    def run(self, ops: NDArray[np.void]) -> None:
        """Run operations up to the first END."""
        self._work(self._address, LEADER, ops.ctypes.data)
        if code := self._board[UNKNOWN_CODE // WORD_BYTES]:
            raise NotImplementedError(f"tasks.py has no branch for the operation with code {code}")
