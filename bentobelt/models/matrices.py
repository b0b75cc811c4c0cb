"""From a model's stored matrices to those that the kernels keep: out of the cache, or read, rounded and packed."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bentobelt.kernels.interface import Matrix, Packer
from bentobelt.models.calibration import Gauge
from bentobelt.models.rounding import rounded
from bentobelt.models.stored import MakeMatrix, StoredMatrix
from bentobelt.quantized import Quantized, Weight, as_floats

TABLE_BITS = 8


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
    progress: Callable[[int], None] = lambda _: None,
) -> Iterator[MakeMatrix]:
    """`measure` runs the sample through the model on a gauge. `progress` is told the weights in each matrix made."""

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
        matrix = packer.matrix(*parts, bias=stored.bias, gate=stored.gate)
        progress(sum(math.prod(part.shape) for part in parts))
        return matrix

    if recipe.fingerprint is None:
        yield make
        return
    from bentobelt.kernels.cpu.shelf import shelf  # a GPU's host need not have its libraries

    with shelf(repr(recipe), packer) as packed:
        yield lambda stored: packed.get(stored.name, functools.partial(make, stored))


def _bits_to_round_to(stored: StoredMatrix, parts: list[Weight], recipe: Recipe) -> int | None:
    if recipe.rounding_bits is None:
        return None
    bits = TABLE_BITS if stored.is_table else recipe.rounding_bits
    if all(isinstance(part, Quantized) and part.bits <= bits for part in parts):
        return None
    return bits
