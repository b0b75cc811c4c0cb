"""What Numba lacks: raw pointers, 16-bit floats, atomics, and an `exp` and a `tanh` that vectorize.

Kernels index pointers, not arrays: an array's test for a negative index keeps LLVM from vectorizing.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bentobelt.kernels.cpu.isa import HAS_FLOAT16, IS_X86, kernel
from bentobelt.kernels.cpu.tile import FLOAT16, FLOAT32
from bentobelt.kernels.cpu.vectors import F16, F32, I8, I16, I32, I64, constant, emit_call, emit_prefetch, from_ir

f32 = np.float32

MIN_INT32 = -(2**31)
BFLOAT16_NAN = 0x7FC0
MANTISSA_BITS = 23
EXPONENT_BIAS = 127
EXP_MIN = -87.0  # outside these two, the result is no normal float32
EXP_MAX = 88.0
EXP_DEGREE = 6
TANH_SERIES = (1.0, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)  # the coefficients of x, x^3, x^5 and so on
TANH_SERIES_LIMIT = 0.35  # below this, the next term is under 3e-7 of the sum
# Added to a small whole number, this leaves that number and the exponent's bias in the low bits of the sum.
TO_BIASED_EXPONENT = 1.5 * 2**MANTISSA_BITS + EXPONENT_BIAS


def view(kind: Any) -> Any:
    """A function from an address to a pointer or record of this kind."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(types.int64), emit))


floats = view(types.CPointer(types.float32))
ints = view(types.CPointer(types.int32))
shorts = view(types.CPointer(types.int16))
signed_bytes = view(types.CPointer(types.int8))
longs = view(types.CPointer(types.int64))


@from_ir(types.int16, types.float32)
def to_bfloat16(b: Any, x: Any) -> Any:
    """Round to nearest, ties to even."""
    word = b.bitcast(x, I32)
    last_kept_bit = b.and_(b.lshr(word, I32(16)), I32(1))
    rounded = b.add(word, b.add(I32(0x7FFF), last_kept_bit))
    is_nan = b.fcmp_unordered("uno", x, x)
    return b.select(is_nan, I16(BFLOAT16_NAN), b.trunc(b.lshr(rounded, I32(16)), I16))


def _flip(b: Any, word: Any) -> Any:
    """Invert all but the sign of a negative word, since negative floats sort backwards. It is its own inverse."""
    ones_if_negative = b.ashr(word, I32(31))
    return b.xor(word, b.lshr(ones_if_negative, I32(1)))


def emit_exp(b: Any, x: Any, least: float = EXP_MIN, may_be_positive: bool = True) -> Any:
    """2^n * 2^f with n an integer and |f| <= 1/2, the second by its series. Zero below `least`; NaN stays NaN.

    `x` is a float, or a vector of them.
    """
    lanes = getattr(x.type, "count", 0)
    words = ir.VectorType(I32, lanes) if lanes else I32
    suffix = f"v{lanes}f32" if lanes else "f32"

    def number(value: float, kind: Any = x.type) -> Any:
        return constant(kind, value) if lanes else kind(value)

    clipped = b.select(b.fcmp_ordered(">", x, number(EXP_MAX)), number(EXP_MAX), x) if may_be_positive else x
    power = b.fmul(clipped, number(float(1 / np.log(2))))
    whole = emit_call(b, f"llvm.rint.{suffix}", x.type, power)
    fraction = b.fsub(power, whole)
    exponent = b.fadd(whole, number(TO_BIASED_EXPONENT))

    coefficients = [1.0]  # ln(2)^k / k!
    for k in range(1, EXP_DEGREE + 1):
        coefficients.append(coefficients[-1] * float(np.log(2) / k))
    series = number(coefficients.pop())
    for coefficient in reversed(coefficients):
        series = emit_call(b, f"llvm.fmuladd.{suffix}", x.type, series, fraction, number(coefficient))

    two_to_whole = b.bitcast(b.shl(b.bitcast(exponent, words), number(MANTISSA_BITS, words)), x.type)
    result = b.fmul(series, two_to_whole)
    return b.select(b.fcmp_ordered("<", x, number(least)), number(0.0), result)


@from_ir(types.float32, types.float32)
def tanh(b: Any, x: Any) -> Any:
    """By `exp`, but by its series near zero, where the difference of two exponentials would lose its digits."""
    square = b.fmul(x, x)
    series = F32(TANH_SERIES[-1])
    for coefficient in reversed(TANH_SERIES[:-1]):
        series = emit_call(b, "llvm.fmuladd.f32", F32, series, square, F32(coefficient))
    shortfall = b.fdiv(F32(2.0), b.fadd(emit_exp(b, b.fadd(x, x)), F32(1.0)))
    is_small = b.fcmp_ordered("<", square, F32(TANH_SERIES_LIMIT**2))
    return b.select(is_small, b.fmul(x, series), b.fsub(F32(1.0), shortfall))


exp = from_ir(types.float32, types.float32)(lambda b, x: emit_exp(b, x))
# An integer that sorts as the float does, with NaN beyond the infinities. Maxima of integers vectorize.
rank = from_ir(types.int32, types.float32)(lambda b, x: _flip(b, b.bitcast(x, I32)))
unrank = from_ir(types.float32, types.int32)(lambda b, x: b.bitcast(_flip(b, x), F32))
_from_bfloat16 = from_ir(types.float32, types.int16)(lambda b, x: b.bitcast(b.shl(b.zext(x, I32), I32(16)), F32))
_from_float16 = from_ir(types.float32, types.int16)(lambda b, x: b.fpext(b.bitcast(x, F16), F32))


@kernel
def read(kind: int, address: int, index: int) -> Any:
    if kind == FLOAT32:
        return floats(address)[index]
    if HAS_FLOAT16 and kind == FLOAT16:
        return _from_float16(shorts(address)[index])
    return _from_bfloat16(shorts(address)[index])


@kernel
def peak(values: Any, count: int) -> Any:
    """The largest of these floats."""
    top = np.int32(MIN_INT32)
    for i in range(count):
        top = max(top, rank(values[i]))
    return unrank(top)


def _word(b: Any, address: Any) -> Any:
    return b.inttoptr(address, I64.as_pointer())


atomic_load = from_ir(types.int64, types.int64)(lambda b, address: b.load_atomic(_word(b, address), "acquire", 8))
prefetch = from_ir(types.void, types.int64)(lambda b, address: emit_prefetch(b, b.inttoptr(address, I8.as_pointer())))


@from_ir(types.int64, types.int64, types.int64)
def atomic_add(b: Any, address: Any, amount: Any) -> Any:
    """Returns the sum."""
    return b.add(b.atomic_rmw("add", _word(b, address), amount, "seq_cst"), amount)


@from_ir(types.boolean, types.int64, types.int64, types.int64)
def atomic_replace(b: Any, address: Any, old: Any, new: Any) -> Any:
    """Store `new` if `old` is there, and say whether it was."""
    found_and_replaced = b.cmpxchg(_word(b, address), old, new, "seq_cst")
    return b.extract_value(found_and_replaced, 1)


@from_ir(types.void)
def pause(b: Any) -> None:
    """Tell the core that this thread is spinning."""
    if IS_X86:
        emit_call(b, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        emit_call(b, "llvm.aarch64.hint", ir.VoidType(), I32(1))  # YIELD
