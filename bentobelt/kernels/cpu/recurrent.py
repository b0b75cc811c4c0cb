"""The layers that carry a state. They go token by token, so their bits do not depend on where a text was cut."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from bentobelt.graph.nodes import STATE_ALIGNMENT
from bentobelt.kernels.batch import NO_SLOT
from bentobelt.kernels.cpu import activations
from bentobelt.kernels.cpu.isa import CACHE_LINE_BYTES, FLOAT_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.lines import LINE, LINE_BYTES
from bentobelt.kernels.cpu.records import SPAN_BYTES, span_at, step_at
from bentobelt.kernels.cpu.scalars import exp, f32, floats, ints
from bentobelt.kernels.cpu.tile import IN_ORDER
from bentobelt.kernels.cpu.vectors import F32, I8, I32, I64, broadcast, emit_call, emit_prefetch, from_ir

CONV_COLUMNS = 512  # of a task
SOFTPLUS_LIMIT = 20  # from here on it is its input, to within a float32's rounding


@kernel
def conv_task_count(op: Any) -> int:
    return int(step_at(op.step).span_count * ((op.width + CONV_COLUMNS - 1) // CONV_COLUMNS))


@kernel
def conv(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is CONV_COLUMNS of a span. `weights` are [taps, width], and are summed from the oldest input on."""
    step = step_at(op.step)
    row_bytes = op.width * FLOAT_BYTES
    kept = op.taps - 1
    for i in range(CONV_COLUMNS):
        floats(scratch)[i] = 0
    for task in range(first, last):
        index, piece = divmod(task, (op.width + CONV_COLUMNS - 1) // CONV_COLUMNS)
        span = span_at(step.spans + index * SPAN_BYTES)
        start = piece * CONV_COLUMNS * FLOAT_BYTES
        count = min(CONV_COLUMNS, op.width - piece * CONV_COLUMNS)
        for row in range(span.first_row, span.first_row + span.rows):
            out = floats(op.out + row * op.out_stride + start)
            bias = floats(op.bias + start if op.bias else scratch)
            for i in range(count):
                out[i] = bias[i]
            for tap in range(op.taps):
                x = floats(_conv_input(op, span, row - kept + tap, start, scratch))
                weights = floats(op.weights + tap * row_bytes + start)
                for i in range(count):
                    out[i] += weights[i] * x[i]
            if op.activation:
                activations.apply(op.activation, out, count)
            slot = ints(step.saves)[row]
            for age in range(0 if slot == NO_SLOT else kept):
                x = floats(_conv_input(op, span, row + 1 - kept + age, start, scratch))
                saved = floats(op.states + slot * op.slot_bytes + age * row_bytes + start)
                for i in range(count):
                    saved[i] = x[i]


@kernel
def _conv_input(op: Any, span: Any, row: int, start: int, zeros: int) -> int:
    """A row before the span's first is in its state."""
    if row >= span.first_row:
        return int(op.x + row * op.x_stride + start)
    if span.slot == NO_SLOT:
        return zeros
    age = op.taps - 1 + row - span.first_row
    return int(op.states + span.slot * op.slot_bytes + age * op.width * FLOAT_BYTES + start)


def scan_scratch_floats(key_dim: int, rows: int) -> int:
    """For two lines, a strip, and two numbers for each row."""
    return (2 + key_dim) * WIDTH + 2 * rows


@kernel
def scan(op: Any, first: int, last: int, scratch: int) -> None:
    """A task is a head of a span. x is q and y is dt. Keys have `kv_heads` heads of `dim`.

    A head's state lies in strips of [dim, WIDTH]. Its columns are independent, so one strip stays in the L1 cache
    for all of the span's rows. Sums go over the even rows of a strip and over the odd ones, which are then added.
    """
    step = step_at(op.step)
    strip_bytes = op.dim * LINE_BYTES
    head_bytes = (op.value_dim + STATE_ALIGNMENT - 1) // STATE_ALIGNMENT * STATE_ALIGNMENT * op.dim * FLOAT_BYTES
    factors = floats(scratch + 2 * LINE_BYTES + strip_bytes)
    for task in range(first, last):
        index, head = divmod(task, op.heads)
        span = span_at(step.spans + index * SPAN_BYTES)
        for token in range(span.rows):
            factors[2 * token], factors[2 * token + 1] = _decay_and_rate(op, span.first_row + token, head)
        for column in range(0, op.value_dim, WIDTH):
            in_slots = op.states + head * head_bytes + column // WIDTH * strip_bytes
            _scan_strip(op, span, head, column, in_slots, factors, scratch)


@kernel
def _decay_and_rate(op: Any, row: int, head: int) -> Any:
    """The rate is what u is multiplied by."""
    dt = floats(op.y + row * op.y_stride)[head] + floats(op.bias)[head]
    if dt < SOFTPLUS_LIMIT:
        dt = np.log1p(exp(dt))
    decay = exp(-exp(floats(op.a_log)[head]) * dt)
    if op.skip:
        return decay, dt
    return decay, f32(1) / (f32(1) + exp(-floats(op.beta + row * op.beta_stride)[head]))


@kernel
def _scan_strip(op: Any, span: Any, head: int, column: int, in_slots: int, factors: Any, scratch: int) -> None:
    u = floats(scratch)
    sums = floats(scratch + LINE_BYTES)
    spare = scratch + 2 * LINE_BYTES
    state = in_slots + span.slot * op.slot_bytes
    ahead = state + op.dim * LINE_BYTES  # the next strip, of which each pass fetches half
    if span.slot == NO_SLOT:
        state = ahead = spare
        for i in range(op.dim * WIDTH):
            floats(spare)[i] = 0
    columns = min(WIDTH, op.value_dim - column)
    of_key = head // (op.heads // op.kv_heads) * op.dim * FLOAT_BYTES
    of_value = (head * op.value_dim + column) * FLOAT_BYTES
    for i in range(WIDTH):
        u[i] = 0
    for token in range(span.rows):
        row = span.first_row + token
        decay, rate = factors[2 * token], factors[2 * token + 1]
        q = op.x + row * op.x_stride + of_key
        k = op.new_keys + row * op.new_keys_stride + of_key
        v = floats(op.new_values + row * op.new_values_stride + of_value)
        if op.skip:
            for i in range(columns):
                u[i] = rate * v[i]
        else:
            _recall(state, k, op.dim, ahead, scratch + LINE_BYTES)
            for i in range(columns):
                u[i] = rate * (v[i] - decay * sums[i])
        slot = ints(step_at(op.step).saves)[row]
        target = spare if slot == NO_SLOT else in_slots + slot * op.slot_bytes
        later = ahead + op.dim * LINE_BYTES // 2
        if slot != NO_SLOT and token == span.rows - 1:
            _update_past_caches(state, target, q, k, op.dim, decay, later, scratch)
        else:
            _update(state, target, q, k, op.dim, decay, later, scratch)
        state = target
        skip = floats(op.skip)[head] if op.skip else f32(0)
        out = floats(op.out + row * op.out_stride + of_value)
        for i in range(columns):
            out[i] = sums[i] + skip * v[i]


def _line(b: Any, address: Any, index: Any = None) -> Any:
    return b.gep(b.inttoptr(address, LINE.as_pointer()), [index or I64(0)])


def _entry(b: Any, address: Any, index: Any) -> Any:
    return broadcast(b, b.load(b.gep(b.inttoptr(address, F32.as_pointer()), [index])), WIDTH)


def _multiply_add(b: Any, x: Any, y: Any, total: Any) -> Any:
    return emit_call(b, f"llvm.fmuladd.v{WIDTH}f32", LINE, x, y, total)


def _sum_lines(b: Any, count: Any, weights: Any, line_at: Any, ahead: Any, out: Any) -> None:
    """Writes the sum of line_at(i) * weights[i], and prefetches half as many lines."""
    totals = [cgutils.alloca_once_value(b, LINE(None)) for _ in range(2)]
    for total in totals:
        b.store(LINE(None), total)
    with cgutils.for_range(b, b.lshr(count, I64(1))) as pair:
        fetched = b.bitcast(_line(b, ahead, pair.index), I8.as_pointer())
        for offset in range(0, LINE_BYTES, CACHE_LINE_BYTES):
            emit_prefetch(b, b.gep(fetched, [I64(offset)]))
        for parity, total in enumerate(totals):
            index = b.add(b.shl(pair.index, I64(1)), I64(parity))
            b.store(_multiply_add(b, line_at(index), _entry(b, weights, index), b.load(total)), total)
    b.store(b.fadd(*map(b.load, totals), flags=IN_ORDER), out, align=FLOAT_BYTES)


@from_ir(types.void, *[types.int64] * 5)
def _recall(b: Any, state: Any, k: Any, count: Any, ahead: Any, out: Any) -> None:
    """S^T k"""
    _sum_lines(b, count, k, lambda index: b.load(_line(b, state, index), align=FLOAT_BYTES), ahead, _line(b, out))


def _updater(past_caches: bool) -> Any:
    """A store that goes past the caches does not first read the memory that it replaces."""

    @from_ir(types.void, *[types.int64] * 5, types.float32, types.int64, types.int64)
    def update(b: Any, state: Any, target: Any, q: Any, k: Any, count: Any, decay: Any, ahead: Any, lines: Any) -> None:
        """`lines` holds u, and then gets S^T q of the new state."""
        u = b.load(_line(b, lines), align=FLOAT_BYTES)
        decays = broadcast(b, decay, WIDTH)

        def updated(index: Any) -> Any:
            decayed = b.fmul(b.load(_line(b, state, index), align=FLOAT_BYTES), decays, flags=("nsz",))
            line = _multiply_add(b, _entry(b, k, index), u, decayed)
            store = b.store(line, _line(b, target, index), align=min(LINE_BYTES, CACHE_LINE_BYTES))
            if past_caches:
                store.set_metadata("nontemporal", b.module.add_metadata([I32(1)]))
            return line

        _sum_lines(b, count, q, updated, ahead, _line(b, lines, I64(1)))

    return update


_update = _updater(past_caches=False)
_update_past_caches = _updater(past_caches=True)
