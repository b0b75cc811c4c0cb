"""From a model's stored matrices to those that the kernels keep: out of the cache, or read, rounded and packed."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from bentobelt.kernels.interface import Backend, Matrix
from bentobelt.kernels.stored import MakeMatrix, StoredMatrix
from bentobelt.loading.caching import cache_entry
from bentobelt.loading.calibration import InputSizes
from bentobelt.loading.rounding import bits_for, rounded
from bentobelt.loading.weight_cache import cached_matrices
from bentobelt.quantized import Quantized, Weight, as_floats


@dataclass(frozen=True)
class Recipe:
    rounding_bits: int | None = None
    fingerprint: str | None = None  # of all else that decides the matrices, to cache them; only for a CPU
    dequantize: bool = False


@contextmanager
def making(
    backend: Backend,
    recipe: Recipe,
    measure: Callable[[], InputSizes],
    inspect: Callable[[Weight], None],
) -> Iterator[MakeMatrix]:
    """`measure` runs the sample through the model. `inspect` sees each part that is about to be packed."""
    input_sizes = functools.cache(measure)

    def make(stored: StoredMatrix) -> Matrix:
        parts = stored.read()
        if recipe.dequantize:
            parts = [as_floats(part) for part in parts]
        if bits := _bits_to_round_to(stored, parts, recipe):
            parts = [*rounded(parts, bits, input_sizes().of(stored.name))]
        for part in parts:
            inspect(part)
        return backend.matrix(*parts, bias=stored.bias, gate=stored.gate)

    if recipe.fingerprint is None:
        yield make
        return
    with cached_matrices(cache_entry("weights", [repr(recipe)])) as packed:

        def cached(stored: StoredMatrix) -> Matrix:
            if stored.name not in packed:
                packed[stored.name] = make(stored)
            return packed[stored.name]

        yield cached


def _bits_to_round_to(stored: StoredMatrix, parts: list[Weight], recipe: Recipe) -> int | None:
    if recipe.rounding_bits is None:
        return None
    bits = bits_for(stored, recipe.rounding_bits)
    if all(isinstance(part, Quantized) and part.bits <= bits and part.has_byte_levels for part in parts):
        return None
    return bits
