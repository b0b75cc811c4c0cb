"""From a model's stored matrices to those that the kernels keep: out of the cache, or read, rounded and packed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bentobelt.kernels.interface import Matrix, Packer
from bentobelt.models.calibration import Gauge
from bentobelt.models.rounding import bits_for, rounded
from bentobelt.models.stored import MakeMatrix, StoredMatrix
from bentobelt.quantized import Quantized, Weight, as_floats


@dataclass(frozen=True)
class Recipe:
    rounding_bits: int | None = None
    fingerprint: str | None = None  # of all else that decides the matrices, to cache them; only for a CPU
    dequantize: bool = False


def as_stored(packer: Packer) -> MakeMatrix:
    return lambda stored: packer.matrix(*stored.read(), bias=stored.bias, gate=stored.gate)


@contextmanager
def making(
    packer: Packer,
    recipe: Recipe,
    measure: Callable[[Gauge], None],
    inspect: Callable[[Weight], None],
) -> Iterator[MakeMatrix]:
    """`measure` runs the sample through the model on a gauge. `inspect` sees each part that is about to be packed."""

    @functools.cache
    def gauge() -> Gauge:
        fresh = Gauge()
        measure(fresh)
        return fresh

    def make(stored: StoredMatrix) -> Matrix:
        parts = stored.read()
        if recipe.dequantize:
            parts = [as_floats(part) for part in parts]
        if bits := _bits_to_round_to(stored, parts, recipe):
            parts = [*rounded(parts, bits, gauge().input_sizes(stored.name))]
        for part in parts:
            inspect(part)
        return packer.matrix(*parts, bias=stored.bias, gate=stored.gate)

    if recipe.fingerprint is None:
        yield make
        return
    from bentobelt.kernels.cpu.shelf import shelf  # which imports Numba

    with shelf(repr(recipe), packer) as packed:
        yield lambda stored: packed.get(stored.name, functools.partial(make, stored))


def _bits_to_round_to(stored: StoredMatrix, parts: list[Weight], recipe: Recipe) -> int | None:
    if recipe.rounding_bits is None:
        return None
    bits = bits_for(stored, recipe.rounding_bits)
    if all(isinstance(part, Quantized) and part.bits <= bits and part.has_byte_levels for part in parts):
        return None
    return bits
