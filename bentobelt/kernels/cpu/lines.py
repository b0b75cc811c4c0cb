"""Work on lines of WIDTH floats, by their addresses. LLVM leaves loops scalar that are as short as these."""

from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from bentobelt.kernels.cpu.isa import FLOAT_BYTES, WIDTH, kernel
from bentobelt.kernels.cpu.rounding import TO_INTEGER
from bentobelt.kernels.cpu.scalars import emit_exp, floats
from bentobelt.kernels.cpu.tile import BYTES, CACHE_KINDS, FLOAT32, IN_ORDER, SHORTS
from bentobelt.kernels.cpu.vectors import F32, I8, I16, I32, I64, Vectors, broadcast, constant, emit_call, from_ir

LINE_BYTES = WIDTH * FLOAT_BYTES
LINE = ir.VectorType(F32, WIDTH)
LANES = ir.VectorType(I32, WIDTH)
EXACT = ("nsz",)  # as IN_ORDER, and never fused with its neighbour
LEAST_EXPONENT = -40.0  # a smaller weight changes no sum, and its product with a scale could be a slow subnormal
MIN_SCALE = 1e-30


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


@from_ir(types.void, types.int64, types.int64, types.int64, types.float32)
def to_floats(b: Any, address: Any, end: Any, scales: Any, factor: Any) -> None:
    """Each int32 of the lines up to `end` is multiplied by its own one of `scales`, and by `factor`."""
    with cgutils.for_range_slice(b, I64(0), b.sub(end, address), I64(LINE_BYTES)) as (offset, _):
        own = b.add(address, offset)
        line = b.fmul(b.sitofp(b.bitcast(_load(b, own), LANES), LINE), _load(b, b.add(scales, offset)), flags=IN_ORDER)
        _store(b, b.fmul(line, broadcast(b, factor, WIDTH), flags=IN_ORDER), own)


@from_ir(types.float32, types.int64, types.int64, types.int64, types.float32, types.float32)
def to_shorts(b: Any, address: Any, end: Any, scales: Any, max_entry: Any, max_sum: Any) -> Any:
    """The floats up to `end`, of which none is negative, are multiplied by `scales` and rounded to int16 within these
    limits. Those lie side by side from `address` on. Returns their scale."""
    top, total = (cgutils.alloca_once_value(b, LINE(None)) for _ in range(2))
    size = b.sub(end, address)
    with cgutils.for_range_slice(b, I64(0), size, I64(LINE_BYTES)) as (offset, _):
        weights = _load(b, b.add(address, offset))
        line = b.fmul(weights, _load(b, b.add(scales, offset)), flags=EXACT)
        line = b.select(b.fcmp_unordered("!=", weights, LINE(None)), line, LINE(None))  # a hidden token's may be NaN
        _store(b, line, b.add(address, offset))
        b.store(_larger(b, line, b.load(top)), top)
        b.store(b.fadd(b.load(total), line, flags=EXACT), total)
    by_entry = b.fdiv(_folded(b, b.load(top), partial(_larger, b)), max_entry)
    by_sum = b.fdiv(_folded(b, b.load(total), b.fadd), max_sum)
    scale = _larger(b, _larger(b, by_entry, F32(MIN_SCALE)), by_sum)  # a NaN is in the sum, and is taken from there
    inverse = broadcast(b, b.fdiv(F32(1), scale), WIDTH)
    with cgutils.for_range_slice(b, I64(0), size, I64(LINE_BYTES)) as (offset, _):
        line = _load(b, b.add(address, offset))
        line = emit_call(b, f"llvm.fmuladd.v{WIDTH}f32", LINE, line, inverse, constant(LINE, TO_INTEGER))
        halves = b.bitcast(line, ir.VectorType(I16, 2 * WIDTH))
        rounded = b.shuffle_vector(halves, halves, LANES(list(range(0, 2 * WIDTH, 2))))
        b.store(rounded, b.inttoptr(b.add(address, b.lshr(offset, I64(1))), rounded.type.as_pointer()), align=1)
    return scale


@from_ir(types.void, types.int64, types.boolean, types.float32, types.int64, types.float32)
def blend_line(b: Any, source: Any, is_int32: Any, scale: Any, target: Any, kept: Any) -> None:
    """target = target * kept + source * scale"""
    line = _load(b, source)
    line = b.select(is_int32, b.sitofp(b.bitcast(line, LANES), LINE), line)
    earlier = b.fmul(_load(b, target), broadcast(b, kept, WIDTH), flags=EXACT)
    _store(b, emit_call(b, f"llvm.fmuladd.v{WIDTH}f32", LINE, line, broadcast(b, scale, WIDTH), earlier), target)


@from_ir(types.float32, types.int64, types.int64)
def largest(b: Any, address: Any, end: Any) -> Any:
    """In the lines up to the address `end`, but for any NaN."""
    top = cgutils.alloca_once_value(b, constant(LINE, float("-inf")))
    with cgutils.for_range_slice(b, address, end, I64(LINE_BYTES)) as (own, _):
        b.store(_larger(b, _load(b, own), b.load(top)), top)
    return _folded(b, b.load(top), partial(_larger, b))


@from_ir(types.float32, types.int64, types.int64, types.float32, types.float32)
def exponentiate(b: Any, address: Any, end: Any, top: Any, scale: Any) -> Any:
    """Each x of the lines up to `end` becomes exp((x - top) * scale). Returns their sum, taken lane by lane."""
    total = cgutils.alloca_once_value(b, LINE(None))
    with cgutils.for_range_slice(b, address, end, I64(LINE_BYTES)) as (own, _):
        line = b.fmul(b.fsub(_load(b, own), broadcast(b, top, WIDTH)), broadcast(b, scale, WIDTH))
        line = emit_exp(b, line, LEAST_EXPONENT, may_be_positive=False)
        _store(b, line, own)
        b.store(b.fadd(b.load(total), line), total)
    return _folded(b, b.load(total), b.fadd)


@from_ir(types.void, types.int64, types.int64, types.int64, types.int64, types.int64)
def _transpose(b: Any, kind: Any, source: Any, stride: Any, count: Any, target: Any) -> None:
    """Each round zips the first half of the lines with the second. Two pairs make a square, which moves as one."""
    rows = [b.select(b.icmp_signed("<", I64(row), count), I64(row), I64(0)) for row in range(WIDTH)]
    sources = [b.add(source, b.mul(row, stride)) for row in rows]
    for own in Vectors(b, WIDTH, ()).cases(kind, CACHE_KINDS):
        size = WIDTH if own == FLOAT32 else WIDTH // 2
        half = size // 2
        entries = ir.VectorType(I64 if own == SHORTS else I32, size)
        lines = [b.load(b.inttoptr(each, entries.as_pointer()), align=1) for each in sources[:size]]
        if own != FLOAT32:
            numbers = ir.VectorType(I8 if own == BYTES else I16, 4 * size)
            turned = ir.VectorType(I32, 4 * size)([4 * square + i for square in range(size) for i in (0, 2, 1, 3)])
            lines = [b.bitcast(line, numbers) for line in lines]
            lines = [b.bitcast(b.shuffle_vector(line, line, turned), entries) for line in lines]
        zips = [[start + lane // 2 + lane % 2 * size for lane in range(size)] for start in (0, half)]
        orders = [ir.VectorType(I32, size)(each) for each in zips]
        for _ in range(half.bit_length()):
            lines = [b.shuffle_vector(lines[i], lines[half + i], order) for i in range(half) for order in orders]
        for i, line in enumerate(lines):
            b.store(line, b.gep(b.inttoptr(target, entries.as_pointer()), [I32(i)]), align=1)


@kernel
def transpose(kind: int, source: int, stride: int, count: int, target: int) -> None:
    """WIDTH by WIDTH numbers of a cache's kind, in lines `stride` apart. The first stands in for any after `count`."""
    _transpose(kind, source, stride, count, target)
