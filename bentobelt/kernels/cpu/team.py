"""Threads that run a program together, without the GIL from its first operation to its last.

Tasks are numbered by a counter that only grows. Threads claim those of the open operation, and whoever
finishes the last one opens the next. No thread is ever waited for unless it holds a task, so a core that
the event loop has taken costs its share and no more. Between programs, helpers sleep on a pipe.
"""

import functools
import os
import threading
import weakref
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba import types
from numpy.typing import NDArray

from bentobelt.kernels.cpu import attention, dense, program, sampling
from bentobelt.kernels.cpu.isa import entry, kernel
from bentobelt.kernels.cpu.program import op_at, step_at
from bentobelt.kernels.cpu.scalars import atomic_add, atomic_load, atomic_replace, pause, view

# Byte offsets into the shared board. What is written often has a cache line of its own.
CLAIMED, FINISHED, OPEN, FIRST, OPERATION, RUNNING, THREADS, PIPE = 0, 128, 256, 264, 272, 280, 288, 296
DISMISSED, BYTES = 312, 384
OP_BYTES = program.OP.itemsize
SPINS = 2000  # about 50 µs, after which a thread that has nothing to do offers its core

_words = view(types.CPointer(types.int64))
_read = types.ExternalFunction("read", types.int64(types.int32, types.int64, types.int64))
_write = types.ExternalFunction("write", types.int64(types.int32, types.int64, types.int64))
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))


@kernel
def _task_count(op: Any) -> Any:
    rows = _words(op.rows)[0]
    if op.code in (program.LINEAR, program.GATED):
        return dense.linear_tasks(op, rows)
    return step_at(op.step).run_count * op.kv_heads if op.code == program.ATTEND else rows


@numba.njit(inline="always")
def _run_tasks(op: Any, first: int, last: int, thread: int) -> None:
    scratch = op.scratch + thread * op.scratch_stride
    if op.code in (program.LINEAR, program.GATED):
        dense.linear(op, _words(op.rows)[0], first, last, scratch)
    elif op.code == program.NORM:
        dense.norm(op, first, last)
    elif op.code == program.STORE:
        attention.store(op, first, last, scratch)
    elif op.code == program.ATTEND:
        attention.attend(op, first, last, scratch)
    elif op.code == program.NARROW:
        dense.narrow(op, first, last)
    elif op.code == program.GATHER:
        dense.gather(op, first, last)
    elif op.code == program.EMBED:
        dense.embed(op, first, last)
    else:
        sampling.sample(op, first, last, scratch)


@kernel
def _open(board: int, address: int) -> None:
    """Open the first operation from `address` on that has tasks, or end the program."""
    while op_at(address).code != program.END:
        count = _task_count(op_at(address))
        if count:
            _words(board + OPERATION)[0], _words(board + FIRST)[0] = address, atomic_load(board + OPEN)
            atomic_add(board + OPEN, count)
            return
        address += OP_BYTES
    atomic_add(board + RUNNING, -1)


def _work(board: int, thread: int, ops: int) -> None:
    """Thread 0 starts the program at `ops`, and returns when it ends. The others return when dismissed."""
    threads, pipe, idle = _words(board + THREADS)[0], _words(board + PIPE + 8 * (thread == 0))[0], 0
    if thread == 0 and ops:
        atomic_add(board + RUNNING, 1)
        _open(board, ops)
        _write(pipe, board + BYTES, threads - 1)
    while True:
        first, limit = atomic_load(board + CLAIMED), atomic_load(board + OPEN)
        if first < limit:
            last = first + max(1, (limit - first) // (2 * threads))  # long stretches first, single tasks last
            if atomic_replace(board + CLAIMED, first, last):
                address, base = _words(board + OPERATION)[0], _words(board + FIRST)[0]
                _run_tasks(op_at(address), first - base, last - base, thread)
                if atomic_add(board + FINISHED, last - first) == limit:
                    _open(board, address + OP_BYTES)
                idle = 0
        elif not atomic_load(board + RUNNING):
            if thread == 0 or atomic_load(board + DISMISSED):
                return
            _read(pipe, board + BYTES, 1)
            idle = 0
        elif idle < SPINS:
            idle += 1
            pause()
        else:
            _usleep(20)


@functools.cache
def compiled_work() -> Any:
    return entry(_work, types.void(types.int64, types.int64, types.int64))


def _help(board: NDArray[np.int64], thread: int) -> None:
    compiled_work()(board.ctypes.data, thread, 0)


def _dismiss(board: NDArray[np.int64], helpers: list[threading.Thread], reading: int, writing: int) -> None:
    """Closing the pipe would wake nobody while a forked child has a copy of it."""
    board[DISMISSED // 8] = 1
    with suppress(BlockingIOError):  # it is full, which wakes them just as well
        os.write(writing, bytes(len(helpers)))
    os.close(writing)
    with suppress(RuntimeError):
        for helper in helpers:
            helper.join()
        os.close(reading)


class Team:
    """The calling thread and `threads - 1` helpers, which end when the team is collected. One caller at a time."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        reading, writing = os.pipe()
        os.set_blocking(writing, False)
        self._board = np.zeros(BYTES // 8 + threads, np.int64)
        self._board[[THREADS // 8, PIPE // 8, PIPE // 8 + 1]] = threads, reading, writing
        self._address = self._board.ctypes.data
        self._work = compiled_work()
        helpers = [
            threading.Thread(target=_help, args=(self._board, thread), name="bentobelt-kernels", daemon=True)
            for thread in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _dismiss, self._board, helpers, reading, writing).atexit = False

    def run(self, ops: NDArray[np.void]) -> None:
        """Run operations up to the first END."""
        self._work(self._address, 0, ops.ctypes.data)
