"""What Numba lacks: raw pointers, 16-bit floats, atomics, and an `exp` that vectorizes.

Kernels index pointers, not arrays: an array's test for a negative index keeps LLVM from vectorizing.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from bentobelt.kernels.cpu.isa import HAS_FLOAT16, IS_X86, kernel
from bentobelt.kernels.cpu.tile import BFLOAT16, F32, FLOAT16, FLOAT32, I16, I32, I64

F16 = ir.HalfType()
f32 = np.float32


def _unary(result: Any, operand: Any, build: Callable[[Any, Any], Any]) -> Any:
    return intrinsic(lambda _, x: (result(operand), lambda _, builder, __, values: build(builder, values[0])))


def view(kind: Any) -> Any:
    """A function from an address to a pointer or record of this kind."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(types.int64), emit))


floats, ints, shorts = (view(types.CPointer(each)) for each in (types.float32, types.int32, types.int16))


def _to_bfloat16(b: Any, x: Any) -> Any:
    """Round to nearest, ties to even."""
    word = b.bitcast(x, I32)
    rounded = b.add(word, b.add(I32(0x7FFF), b.and_(b.lshr(word, I32(16)), I32(1))))
    return b.select(b.fcmp_unordered("uno", x, x), I16(0x7FC0), b.trunc(b.lshr(rounded, I32(16)), I16))


def _flip(b: Any, word: Any) -> Any:
    return b.xor(word, b.lshr(b.ashr(word, I32(31)), I32(1)))


def _exp(b: Any, x: Any) -> Any:
    """2^n * 2^f with n an integer and |f| <= 1/2, the second by its series. Zero below -87; NaN stays NaN."""
    clipped = b.select(b.fcmp_ordered(">", x, F32(88.0)), F32(88.0), x)
    power = b.fmul(clipped, F32(float(1 / np.log(2))))
    whole = b.call(cgutils.get_or_insert_function(b.module, ir.FunctionType(F32, [F32]), "llvm.rint.f32"), [power])
    fraction = b.fsub(power, whole)
    shifted = b.fadd(whole, F32(1.5 * 2**23 + 127))  # leaves n + 127 in the low bits
    multiply_add = cgutils.get_or_insert_function(b.module, ir.FunctionType(F32, [F32] * 3), "llvm.fmuladd.f32")
    terms = [F32(float(term)) for term in np.cumprod([1, *(np.log(2) / np.arange(1, 7))])]
    series = terms.pop()
    while terms:
        series = b.call(multiply_add, [series, fraction, terms.pop()])
    scaled = b.fmul(series, b.bitcast(b.shl(b.bitcast(shifted, I32), I32(23)), F32))
    return b.select(b.fcmp_ordered("<", x, F32(-87.0)), F32(0.0), scaled)


exp = _unary(types.float32, types.float32, _exp)
# An integer that sorts as the float does, with NaN beyond the infinities. Maxima of integers vectorize.
rank = _unary(types.int32, types.float32, lambda b, x: _flip(b, b.bitcast(x, I32)))
unrank = _unary(types.float32, types.int32, lambda b, x: b.bitcast(_flip(b, x), F32))
to_bfloat16 = _unary(types.int16, types.float32, _to_bfloat16)
_from_bfloat16 = _unary(types.float32, types.int16, lambda b, x: b.bitcast(b.shl(b.zext(x, I32), I32(16)), F32))
_to_float16 = _unary(types.int16, types.float32, lambda b, x: b.bitcast(b.fptrunc(x, F16), I16))
_from_float16 = _unary(types.float32, types.int16, lambda b, x: b.fpext(b.bitcast(x, F16), F32))


@kernel
def write(kind: int, address: int, index: int, value: float) -> None:
    if kind == BFLOAT16:
        shorts(address)[index] = to_bfloat16(value)
    elif HAS_FLOAT16 and kind == FLOAT16:
        shorts(address)[index] = _to_float16(value)
    else:
        floats(address)[index] = value


@kernel
def read(kind: int, address: int, index: int) -> Any:
    if kind == FLOAT32:
        return floats(address)[index]
    if HAS_FLOAT16 and kind == FLOAT16:
        return _from_float16(shorts(address)[index])
    return _from_bfloat16(shorts(address)[index])


@kernel
def peak(values: Any, count: int) -> Any:
    top = np.int32(-(2**31))
    for i in range(count):
        top = max(top, rank(values[i]))
    return unrank(top)


def _word(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I64.as_pointer())


atomic_load = _unary(types.int64, types.int64, lambda b, address: b.load_atomic(_word(b, address), "acquire", 8))


@intrinsic
def atomic_add(_: Any, address: Any, amount: Any) -> Any:
    """Returns the sum."""

    def emit(_: Any, b: Any, __: Any, values: Any) -> Any:
        return b.add(b.atomic_rmw("add", _word(b, values[0]), values[1], "seq_cst"), values[1])

    return types.int64(types.int64, types.int64), emit


@intrinsic
def atomic_replace(_: Any, address: Any, old: Any, new: Any) -> Any:
    """Store `new` if `old` is there, and say whether it was."""

    def emit(_: Any, b: Any, __: Any, values: Any) -> Any:
        return b.extract_value(b.cmpxchg(_word(b, values[0]), values[1], values[2], "seq_cst"), 1)

    return types.boolean(types.int64, types.int64, types.int64), emit


@intrinsic
def pause(_: Any) -> Any:
    def emit(context: Any, b: Any, *_: Any) -> Any:
        name, hint = ("llvm.x86.sse2.pause", []) if IS_X86 else ("llvm.aarch64.hint", [I32(1)])
        b.call(cgutils.get_or_insert_function(b.module, ir.FunctionType(ir.VoidType(), [I32] * len(hint)), name), hint)
        return context.get_dummy_value()

    return types.void(), emit
