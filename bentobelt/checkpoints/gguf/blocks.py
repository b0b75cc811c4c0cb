"""GGUF's types of block, and how each is unpacked into the publisher's own integers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

HALF = "<f2"
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice those of E2M1, so they are whole
WIDENED_GROUP = 32


class Unpacked(NamedTuple):
    """The fields of a `Quantized`, with a row for each block."""

    codes: Array
    scales: Array
    offsets: Array | None = None
    scale_multipliers: Array | None = None
    offset_multipliers: Array | None = None


@dataclass(frozen=True)
class BlockType:
    fields: dict[str, str | int]  # in the order stored: a number's dtype, or a count of bytes
    unpack_fields: Callable[[Array], Unpacked]
    bits: int
    zero: int = 0
    levels: tuple[int, ...] | None = None

    def unpack(self, data: bytes) -> Unpacked:
        layout = [(name, f"{form}u1" if isinstance(form, int) else form) for name, form in self.fields.items()]
        return self.unpack_fields(np.frombuffer(data, np.dtype(layout)))


def _spread(packed: Array, bits: int, run: int) -> Array:
    """From [blocks, bytes], a byte for each field of `bits`.

    Each `run` bytes give all their lowest fields, then the next lowest, and so on. Runs are moved as single items,
    since NumPy is slow on a short inner loop.
    """
    contiguous = np.ascontiguousarray(packed)
    whole_run = np.dtype(f"V{run}")
    spread = np.empty((contiguous.size // run, 8 // bits), whole_run)
    for field in range(8 // bits):
        plane = (contiguous >> (field * bits)) & (2**bits - 1)
        spread[:, field] = plane.reshape(-1).view(whole_run)
    return spread.view(np.uint8).reshape(len(packed), -1)


def _small_codes(blocks: Array) -> Array:
    """Of a block of 32."""
    codes = _spread(blocks["low"], bits=4, run=16)
    if "high" in (blocks.dtype.names or ()):
        codes += 16 * np.unpackbits(blocks["high"].reshape(-1), bitorder="little").reshape(codes.shape)
    return codes


def _symmetric(blocks: Array) -> Unpacked:
    return Unpacked(_small_codes(blocks), blocks["scale"])


def _with_offset(blocks: Array) -> Unpacked:
    return Unpacked(_small_codes(blocks), blocks["scale"], blocks["offset"])


def _q8_0(blocks: Array) -> Unpacked:
    return Unpacked(np.ascontiguousarray(blocks["signed"]) ^ 128, blocks["scale"])


def _mxfp4(blocks: Array) -> Unpacked:
    return Unpacked(_small_codes(blocks), np.ldexp(np.float32(1), blocks["exponent"].astype(np.int32) - 128))


def _q2_k(blocks: Array) -> Unpacked:
    codes = _spread(blocks["low"], bits=2, run=32)
    return Unpacked(codes, blocks["scale"], -blocks["minimum"], blocks["pairs"] & 15, blocks["pairs"] >> 4)


def _q3_k(blocks: Array) -> Unpacked:
    codes = _spread(blocks["low"], bits=2, run=32) + 4 * _spread(blocks["high"], bits=1, run=32)
    low = _spread(blocks["multipliers_low"], bits=4, run=8)
    high = _spread(blocks["multipliers_high"], bits=2, run=4)
    return Unpacked(codes, blocks["scale"], scale_multipliers=(low + 16 * high).view(np.int8) - 32)


def _q4_k(blocks: Array) -> Unpacked:
    """Sixteen multipliers have 6 bits each. Those of the last four groups borrow the top bits of the first four."""
    first_scales = np.ascontiguousarray(blocks["first_scales"])
    first_minima = np.ascontiguousarray(blocks["first_minima"])
    last = np.ascontiguousarray(blocks["last_pairs"])
    scales = np.hstack([first_scales & 63, (last & 15) + 16 * (first_scales >> 6)])
    minima = np.hstack([first_minima & 63, (last >> 4) + 16 * (first_minima >> 6)])
    return Unpacked(_spread(blocks["low"], bits=4, run=32), blocks["scale"], -blocks["minimum"], scales, minima)


def _q5_k(blocks: Array) -> Unpacked:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes + 16 * _spread(blocks["high"], bits=1, run=32))


def _q6_k(blocks: Array) -> Unpacked:
    codes = _spread(blocks["low"], bits=4, run=64) + 16 * _spread(blocks["high"], bits=2, run=32)
    return Unpacked(codes, blocks["scale"], scale_multipliers=blocks["multipliers"].view(np.int8))


def _iq4_xs(blocks: Array) -> Unpacked:
    low = _spread(blocks["multipliers_low"], bits=4, run=1)
    high = _spread(blocks["multipliers_high"], bits=2, run=1)
    codes = _spread(blocks["low"], bits=4, run=16)
    return Unpacked(codes, blocks["scale"], scale_multipliers=(low + 16 * high).view(np.int8) - 32)


_K_SCALES: dict[str, str | int] = {
    "scale": HALF,
    "minimum": HALF,
    "first_scales": 4,
    "first_minima": 4,
    "last_pairs": 4,
}

BLOCK_TYPES = {
    "Q4_0": BlockType({"scale": HALF, "low": 16}, _symmetric, bits=4, zero=8),
    "Q4_1": BlockType({"scale": HALF, "offset": HALF, "low": 16}, _with_offset, bits=4),
    "Q5_0": BlockType({"scale": HALF, "high": 4, "low": 16}, _symmetric, bits=5, zero=16),
    "Q5_1": BlockType({"scale": HALF, "offset": HALF, "high": 4, "low": 16}, _with_offset, bits=5),
    "Q8_0": BlockType({"scale": HALF, "signed": 32}, _q8_0, bits=8, zero=128),
    "IQ4_NL": BlockType({"scale": HALF, "low": 16}, _symmetric, bits=4, levels=IQ4_LEVELS),
    "MXFP4": BlockType({"exponent": "u1", "low": 16}, _mxfp4, bits=4, levels=FP4_LEVELS),
    "Q2_K": BlockType({"pairs": 16, "low": 64, "scale": HALF, "minimum": HALF}, _q2_k, bits=4),
    "Q3_K": BlockType(
        {"high": 32, "low": 64, "multipliers_low": 8, "multipliers_high": 4, "scale": HALF}, _q3_k, bits=4, zero=4
    ),
    "Q4_K": BlockType(_K_SCALES | {"low": 128}, _q4_k, bits=4),
    "Q5_K": BlockType(_K_SCALES | {"high": 32, "low": 128}, _q5_k, bits=5),
    "Q6_K": BlockType({"low": 128, "high": 64, "multipliers": 16, "scale": HALF}, _q6_k, bits=6, zero=32),
    "IQ4_XS": BlockType(
        {"scale": HALF, "multipliers_high": 2, "multipliers_low": 4, "low": 128}, _iq4_xs, bits=4, levels=IQ4_LEVELS
    ),
}


@dataclass(frozen=True)
class WidenedType:
    """Any other type that the `gguf` package can dequantize. It is rounded again, to 8 bits."""

    name: str
    bits = 8
    zero = 128
    levels = None

    def unpack(self, data: bytes) -> Unpacked:
        import gguf

        floats = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[self.name])
        groups = floats.reshape(-1, WIDENED_GROUP)
        scales = np.abs(groups).max(1, keepdims=True) / (self.zero - 1)
        codes = np.rint(groups / np.where(scales > 0, scales, 1)) + self.zero
        return Unpacked(codes.astype(np.uint8), scales)


def block_type(name: str) -> BlockType | WidenedType:
    return BLOCK_TYPES.get(name) or WidenedType(name)


def held_bits(name: str) -> float:
    """For each weight of this type, on any device: its code, float16 scales and offsets, and their multipliers."""
    kind = BLOCK_TYPES.get(name)
    if kind is None:
        return WidenedType.bits + 16 / WIDENED_GROUP
    size = sum(form if isinstance(form, int) else np.dtype(form).itemsize for form in kind.fields.values())
    codes, *floats, scale_multipliers, offset_multipliers = kind.unpack(bytes(size))
    halves = sum(each.size for each in floats if each is not None)
    multipliers = sum(each.size for each in (scale_multipliers, offset_multipliers) if each is not None)
    return float(kind.bits + (16 * halves + 8 * multipliers) / codes.size)
