"""Weights by the names of the unquantized model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeAlias

from bentobelt.checkpoints.safetensors import awq, gptq, mxfp4, scaled
from bentobelt.checkpoints.safetensors.modules import FLOATS, Module
from bentobelt.checkpoints.safetensors.schemes import Layout, Scheme
from bentobelt.checkpoints.safetensors.tensors import StoredTensor, list_tensors
from bentobelt.checkpoints.weights import LazyWeights, Weights
from bentobelt.quantized import Weight

Readers: TypeAlias = dict[str, Callable[[], Weight]]


@dataclass(frozen=True)
class Format:
    leaves: tuple[str, ...]  # the last parts of the names of a quantized module's tensors
    readers: Callable[[Module], Readers]


def _one_matrix(read: Callable[[Module], Weight]) -> Callable[[Module], Readers]:
    return lambda module: {f"{module.name}.weight": partial(read, module)}


FORMATS: dict[Layout, Format] = {
    "awq": Format(awq.LEAVES, _one_matrix(awq.read)),
    "gptq": Format(gptq.LEAVES, _one_matrix(gptq.read)),
    "scaled": Format(("weight", *scaled.LEAVES), _one_matrix(scaled.read)),
    "mxfp4": Format(mxfp4.LEAVES, mxfp4.readers),
}
MARKS = {*awq.LEAVES, *gptq.LEAVES, *scaled.LEAVES, *mxfp4.LEAVES}  # any of these shows that a module is quantized
# They say how to round activations and the KV cache. We round those our own way, or not at all.
HINTS = {
    f"{subject}_{kind}"
    for subject in ("input", "output", "activation", "q", "k", "v", "kv", "prob")
    for kind in ("scale", "global_scale", "scale_ub", "zero_point")
}


@contextmanager
def open_weights(files: Sequence[Path], scheme: Scheme | None) -> Iterator[Weights]:
    """A damaged file, or a tensor whose meaning we do not know, raises StartupError: here, or when it is read."""
    tensors = list_tensors(files)
    if scheme is None:
        yield LazyWeights({name: tensor.read for name, tensor in tensors.items()})
        return
    readers: Readers = {}
    for module in _modules(tensors.values(), scheme):
        readers |= _quantized_readers(module) if _is_quantized(module) else _float_readers(module)
    yield LazyWeights(readers)


def _modules(tensors: Collection[StoredTensor], scheme: Scheme) -> list[Module]:
    by_module: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for tensor in tensors:
        module, _, leaf = tensor.name.rpartition(".")
        if leaf not in HINTS:
            by_module[module][leaf] = tensor
    return [Module(name, own, scheme) for name, own in by_module.items()]


def _is_quantized(module: Module) -> bool:
    has_quantized_weight = module.has("weight") and module.tensors["weight"].dtype not in FLOATS
    return has_quantized_weight or not MARKS.isdisjoint(module.tensors)


def _quantized_readers(module: Module) -> Readers:
    if list(module.tensors) == ["scales"]:
        raise module.damage("is an activation with scales of its own, which is not supported")
    own_format = FORMATS[module.scheme.layout]
    biases: Readers = {}
    for leaf, tensor in module.tensors.items():
        if leaf.endswith("bias"):
            biases[tensor.name] = tensor.read
        elif leaf not in own_format.leaves:
            raise module.damage(f"has a tensor {leaf!r}, which is not supported")
    return own_format.readers(module) | biases


def _float_readers(module: Module) -> Readers:
    for leaf, tensor in module.tensors.items():
        is_mask = leaf.endswith("bias")  # older models store theirs as bytes
        if tensor.dtype.itemsize == 1 and tensor.type_name != "BOOL" and not is_mask:
            raise module.damage(f"has {leaf!r} in {tensor.type_name}, in a layout that is not supported")
    return {tensor.name: tensor.read for tensor in module.tensors.values()}
