"""Finding the runs of a step that can attend to a shared prefix together, and so read it once."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bentobelt.kernels.batch import PackedStep, Run
from bentobelt.kernels.cpu.isa import WIDTH
from bentobelt.kernels.cpu.kv import RUN_LENGTH

MIN_SHARED = 64 // WIDTH  # blocks. Fewer are not worth the gathering of queries
TASKS_PER_THREAD = 2  # that prefix groups must leave, so that no thread idles


class PrefixGroup(NamedTuple):
    """Consecutive runs, whose first `shared_blocks` blocks are the same."""

    first_run: int
    runs: int
    shared_blocks: int


class Attending(NamedTuple):
    runs: NDArray[np.int32]  # those of the step, in the order of their groups
    prefix_groups: NDArray[np.int32]  # a PrefixGroup in each row


class _Member(NamedTuple):
    blocks: tuple[int, ...]  # that are full before its first row
    run: Run
    number: int


def arrange(packed: PackedStep, window: int, kv_heads: int, threads: int) -> Attending:
    """By the first block table, whose `window` is the widest. What is the same there is the same in the others."""
    max_rows = min(RUN_LENGTH, len(packed.tokens) * kv_heads // (TASKS_PER_THREAD * threads))
    runs = packed.runs[0]
    _, rows, positions, table_starts = runs.T
    may_join = (rows < max_rows) & (positions >= MIN_SHARED * WIDTH)
    if window:
        may_join &= positions < window
    telling_blocks = packed.tables[table_starts[may_join] + MIN_SHARED - 1].tolist()
    if len(set(telling_blocks)) == len(telling_blocks):
        return Attending(packed.runs, _each_alone(len(runs)))

    tables = packed.tables.tolist()
    members = []
    for number in np.flatnonzero(may_join).tolist():
        run = Run._make(runs[number].tolist())
        members.append(_Member(tuple(tables[run.table_start : run.table_start + run.position // WIDTH]), run, number))
    members.sort()
    others = np.flatnonzero(~may_join).tolist()
    groups = np.array(list(_prefix_groups(members, max_rows, first_run=len(others))), np.int32)
    in_order = packed.runs.take(others + [member.number for member in members], axis=1)
    return Attending(in_order, np.concatenate([_each_alone(len(others)), groups]))


def _each_alone(count: int) -> NDArray[np.int32]:
    prefix_groups = np.zeros((count, len(PrefixGroup._fields)), np.int32)
    prefix_groups[:, 0] = np.arange(count)
    prefix_groups[:, 1] = 1
    return prefix_groups


def _prefix_groups(members: list[_Member], max_rows: int, first_run: int) -> Iterator[PrefixGroup]:
    """`members` are sorted. One joins those before it unless that would halve what they share."""
    start = 0
    while start < len(members):
        shared = members[start].blocks
        rows = members[start].run.rows
        stop = start + 1
        while stop < len(members) and rows + members[stop].run.rows <= max_rows:
            common = tuple(os.path.commonprefix([shared, members[stop].blocks]))
            if len(common) < MIN_SHARED or (stop > start + 1 and 2 * len(common) < len(shared)):
                break
            shared = common
            rows += members[stop].run.rows
            stop += 1
        yield PrefixGroup(first_run + start, stop - start, len(shared) if stop > start + 1 else 0)
        start = stop
