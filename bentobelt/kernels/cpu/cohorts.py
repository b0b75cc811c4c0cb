"""Finding the runs of a step that can attend to a shared prefix together, and so read it once."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bentobelt.kernels.batch import RUN_FIELDS, PackedStep, Run
from bentobelt.kernels.cpu.isa import WIDTH
from bentobelt.kernels.cpu.kv import RUN_LENGTH

MIN_SHARED = 64 // WIDTH  # blocks. Fewer are not worth the gathering of queries
TASKS_PER_THREAD = 2  # that cohorts must leave, so that no thread idles


class Cohort(NamedTuple):
    """Consecutive runs, whose first `shared_blocks` blocks are the same."""

    first_run: int
    runs: int
    shared_blocks: int


class Attending(NamedTuple):
    runs: NDArray[np.int32]  # those of the step, in the order of their cohorts
    cohorts: NDArray[np.int32]  # a Cohort in each row


class _Member(NamedTuple):
    blocks: tuple[int, ...]  # that are full before its first row
    run: Run


def arrange(packed: PackedStep, kv_heads: int, threads: int) -> Attending:
    max_rows = min(RUN_LENGTH, len(packed.tokens) * kv_heads // (TASKS_PER_THREAD * threads))
    _, rows, positions, table_starts = packed.runs.T
    may_join = (rows < max_rows) & (positions >= MIN_SHARED * WIDTH)
    telling_blocks = packed.tables[table_starts[may_join] + MIN_SHARED - 1].tolist()
    if len(set(telling_blocks)) == len(telling_blocks):
        return Attending(packed.runs, _each_alone(len(packed.runs)))

    tables = packed.tables.tolist()
    members = []
    for run in map(Run._make, packed.runs[may_join].tolist()):
        members.append(_Member(tuple(tables[run.table_start : run.table_start + run.position // WIDTH]), run))
    members.sort()
    others = packed.runs[~may_join]
    joined = np.array([member.run for member in members], np.int32).reshape(-1, RUN_FIELDS)
    cohorts = np.array(list(_cohorts(members, max_rows, first_run=len(others))), np.int32)
    return Attending(np.concatenate([others, joined]), np.concatenate([_each_alone(len(others)), cohorts]))


def _each_alone(count: int) -> NDArray[np.int32]:
    cohorts = np.zeros((count, len(Cohort._fields)), np.int32)
    cohorts[:, 0] = np.arange(count)
    cohorts[:, 1] = 1
    return cohorts


def _cohorts(members: list[_Member], max_rows: int, first_run: int) -> Iterator[Cohort]:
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
        yield Cohort(first_run + start, stop - start, len(shared) if stop > start + 1 else 0)
        start = stop
