"""The bytes that a model's weights will take once they are loaded, told before they are fetched."""

from collections.abc import Mapping, Sequence

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.naming import family_name
from bentobelt.checkpoints.stacks import matrix_name
from bentobelt.checkpoints.weights import Quantization
from bentobelt.graph.nodes import Module
from bentobelt.graph.program import WeightCounts
from bentobelt.loading import rounding
from bentobelt.loading.precision import Precision

BITS_WITH_SCALES = {8: 8.05, 4: 4.8}  # for each weight, on average, under int8 and int4
ROW_BYTES = 6  # of a quantized matrix: its factor, and a scale if it has only one
FLOAT_BITS = 16  # in a quantized checkpoint


def stored_bits(modules: Sequence[Module], checkpoint: Checkpoint, other_bytes: int) -> dict[Module, float]:
    """For each weight of the modules that may be quantized. `other_bytes` of the files are of no module."""
    quantization = checkpoint.quantization()
    if quantization is None:
        return {}
    by_name = checkpoint.held_bits()
    if by_name is None:
        stored = checkpoint.stored_bytes()
        return _shared_out(modules, quantization, stored and stored - other_bytes)
    by_name = {family_name(name): bits for name, bits in by_name.items()}
    found = {}
    for module in modules:
        first_half = f"{module.name.removesuffix('input_linear')}gate_proj.weight"
        name = matrix_name(module, 0) if module.experts else f"{module.name}.weight"
        if bits := by_name.get(name) or by_name.get(first_half):
            found[module] = bits
    return found


def module_bytes(modules: Sequence[Module], stored: Mapping[Module, float], held: Precision) -> dict[Module, int]:
    """`stored` are as `stored_bits` gives them."""
    sizes = {}
    for module in modules:
        bits = None if held.dequantizes else stored.get(module)
        if held.rounding_bits and not module.is_exact:
            rounded = rounding.bits_by_name(module.name, module.is_table, held.rounding_bits)
            bits = bits if bits and bits < rounded + 1 else rounded
        if bits is None:
            sizes[module] = module.size * held.dtype.itemsize
        else:
            sizes[module] = int(module.size * bits) // 8 + ROW_BYTES * (module.size // module.inputs)
    return sizes


def without_a_program(counts: WeightCounts | None, checkpoint: Checkpoint, held: Precision) -> int:
    """Roughly, for a model on transformers' modules. 0 if it cannot be told."""
    stored = checkpoint.stored_bytes() if counts is None or held.quantization else None
    if counts is None:
        return stored or 0
    if not held.is_quantized:
        return sum(counts) * held.dtype.itemsize
    rounded = rounded_bytes(counts, held.rounding_bits or 8)
    if stored is None:
        return rounded
    return min(stored, rounded) if held.rounding_bits else stored


def rounded_bytes(weights: WeightCounts, bits: int) -> int:
    return int(weights.layers * BITS_WITH_SCALES[bits] + weights.tables * BITS_WITH_SCALES[8]) // 8


def _shared_out(modules: Sequence[Module], quantization: Quantization, stored: int | None) -> dict[Module, float]:
    """The files' size says how much is wider than the narrowest. Publishers leave experts for the last to widen."""
    quantized = [module for module in modules if not (module.is_table or module.is_exact)]
    floats = sum(module.size for module in modules) - (count := sum(module.size for module in quantized))
    left = 8 * stored - FLOAT_BITS * floats - quantization.stored_bits * count if stored else 0
    found: dict[Module, float] = {}
    for has_experts in (False, True):
        if own := [module for module in quantized if bool(module.experts) == has_experts]:
            size = sum(module.size for module in own)
            more = min(max(0, left) / size, FLOAT_BITS - quantization.held_bits)
            left -= more * size
            found |= dict.fromkeys(own, quantization.held_bits + more)
    return found
