"""Work on lines of WIDTH floats, by their addresses. LLVM leaves loops scalar that are as short as these."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bentobelt.kernels.cpu.isa import FLOAT_BYTES, HALF_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.scalars import emit_exp, floats
from bentobelt.kernels.cpu.vectors import F32, I32, I64, Vectors, broadcast, constant, from_ir

LINE_BYTES = WIDTH * FLOAT_BYTES
LINE = ir.VectorType(F32, WIDTH)
LANES = ir.VectorType(I32, WIDTH)


def _load(b: Any, address: Any) -> Any:
    return b.load(b.inttoptr(address, LINE.as_pointer()), align=FLOAT_BYTES)


def _store(b: Any, line: Any, address: Any) -> None:
    b.store(line, b.inttoptr(address, LINE.as_pointer()), align=FLOAT_BYTES)


def _larger(b: Any, first: Any, second: Any) -> Any:
    return b.select(b.fcmp_ordered(">", first, second), first, second)


def _folded(b: Any, line: Any, combine: Any) -> Any:
    """Its second half onto its first, until one number is left."""
    while (half := line.type.count // 2) > 0:
        halves = (ir.VectorType(I32, half)(list(range(start, start + half))) for start in (0, half))
        line = combine(*(b.shuffle_vector(line, line, each) for each in halves))
    return b.extract_element(line, I32(0))


@from_ir(types.void, types.int64, types.int64)
def copy_line(b: Any, source: Any, target: Any) -> None:
    _store(b, _load(b, source), target)


@from_ir(types.void, types.int64, types.int64)
def add_line(b: Any, source: Any, target: Any) -> None:
    _store(b, b.fadd(_load(b, target), _load(b, source)), target)


@from_ir(types.void, types.int64, types.float32, types.int64)
def _scale_line(b: Any, source: Any, factor: Any, target: Any) -> None:
    _store(b, b.fmul(_load(b, source), broadcast(b, factor, WIDTH)), target)


@kernel
def copy_scaled(source: int, count: int, factor: Any, target: int) -> None:
    whole = count // WIDTH * WIDTH
    for offset in range(0, whole * FLOAT_BYTES, LINE_BYTES):
        _scale_line(source + offset, factor, target + offset)
    for i in range(whole, count):
        floats(target)[i] = floats(source)[i] * factor


@from_ir(types.void, types.int64, types.int32, types.int32)
def hide_outside(b: Any, address: Any, low: Any, high: Any) -> None:
    """All but line[low:high] becomes minus infinity."""
    lanes = LANES(list(range(WIDTH)))
    from_low = b.icmp_signed(">=", lanes, broadcast(b, low, WIDTH))
    is_kept = b.and_(from_low, b.icmp_signed("<", lanes, broadcast(b, high, WIDTH)))
    _store(b, b.select(is_kept, _load(b, address), constant(LINE, float("-inf"))), address)


@from_ir(types.float32, types.int64, types.int64)
def largest(b: Any, address: Any, end: Any) -> Any:
    """In the lines up to the address `end`, but for any NaN."""
    top = cgutils.alloca_once_value(b, constant(LINE, float("-inf")))
    with cgutils.for_range_slice(b, address, end, I64(LINE_BYTES)) as (own, _):
        b.store(_larger(b, _load(b, own), b.load(top)), top)
    return _folded(b, b.load(top), lambda first, second: _larger(b, first, second))


@from_ir(types.float32, types.int64, types.int64, types.float32, types.float32)
def exponentiate(b: Any, address: Any, end: Any, top: Any, scale: Any) -> Any:
    """Each x of the lines up to `end` becomes exp((x - top) * scale). Returns their sum, taken lane by lane."""
    total = cgutils.alloca_once_value(b, LINE(None))
    with cgutils.for_range_slice(b, address, end, I64(LINE_BYTES)) as (own, _):
        line = emit_exp(b, b.fmul(b.fsub(_load(b, own), broadcast(b, top, WIDTH)), broadcast(b, scale, WIDTH)))
        _store(b, line, own)
        b.store(b.fadd(b.load(total), line), total)
    return _folded(b, b.load(total), b.fadd)


@from_ir(types.void, types.int64, types.int64, types.int64, types.int64, types.int64)
def _transpose(b: Any, entry_bytes: Any, source: Any, stride: Any, count: Any, target: Any) -> None:
    """Each round zips the first half of the lines with the second."""
    half = WIDTH // 2
    zips = [LANES([start + lane // 2 + lane % 2 * WIDTH for lane in range(WIDTH)]) for start in (0, half)]
    rows = [b.select(b.icmp_signed("<", I64(row), count), I64(row), I64(0)) for row in range(WIDTH)]
    sources = [b.add(source, b.mul(row, stride)) for row in rows]
    for size in Vectors(b, half, ()).cases(entry_bytes, (1, HALF_BYTES, FLOAT_BYTES)):
        pointer = ir.VectorType(ir.IntType(8 * size), WIDTH).as_pointer()
        lines = [b.load(b.inttoptr(each, pointer), align=1) for each in sources]
        for _ in range(half.bit_length()):
            lines = [b.shuffle_vector(lines[i], lines[half + i], order) for i in range(half) for order in zips]
        for i, line in enumerate(lines):
            b.store(line, b.gep(b.inttoptr(target, pointer), [I32(i)]), align=1)


@kernel
def transpose(entry_bytes: int, source: int, stride: int, count: int, target: int) -> None:
    """WIDTH lines of WIDTH entries, which lie `stride` apart. The first stands in for those after `count`."""
    _transpose(entry_bytes, source, stride, count, target)
