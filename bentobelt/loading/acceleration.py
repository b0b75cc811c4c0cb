"""`accelerate`: the tuned matrix products for a module of the user's own. It needs no transformers."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from bentobelt.graph.nodes import Activation
from bentobelt.graph.program import Program
from bentobelt.hf.replacements import replace_modules
from bentobelt.hf.replacements.linear import PackedLinear, is_altered, is_conv1d, is_linear, is_sensitive
from bentobelt.hf.replacements.weight import PackedMatrix
from bentobelt.kernels.cpu.backend import CpuBackend
from bentobelt.kernels.cpu.weights import fastest
from bentobelt.kernels.interface import LoadedProgram, Matrix
from bentobelt.kernels.stored import StoredMatrix
from bentobelt.loading import encoder_layers, encoder_models, gpu_encoders
from bentobelt.loading.calibration import InputSizes
from bentobelt.loading.encoder_layers import PackedLayer
from bentobelt.loading.encoder_models import PackedModel
from bentobelt.loading.rounding import BYTE, rounded
from bentobelt.loading.tuned import load_program
from bentobelt.quantized import Weight, as_floats

logger = logging.getLogger(__name__)

DTYPES = ("auto", "int16", "int8", "bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Acceleration:
    """By the names of modules. With `packs_batches`, a text's states are the same in any batch."""

    replaced: tuple[str, ...]
    left: Mapping[str, str]  # those with matrices of their own, and why
    packs_batches: bool

    def __str__(self) -> str:
        reasons = ", ".join(f"{count} {reason}" for reason, count in Counter(self.left.values()).items())
        packing = ", including whole encoder layers" if self.packs_batches else ""
        return f"replaced {len(self.replaced)} modules{packing}; left {reasons or 'none'}"


def accelerate(
    module: nn.Module,
    dtype: str = "auto",
    sample: Callable[[], object] | None = None,
    *,
    skip_masked: bool = False,
    whole_encoders: bool = False,
) -> Acceleration:
    """Put the module's linear layers on the CPU's tuned kernels, in place and for inference only.

    dtype: "auto" is 16 bits, and "int8" is 8. The others are as in the setting of that name.
    sample: for int8, a function that runs the module on some typical input, which makes the rounding more exact.
    skip_masked: compute nothing for a position that the attention mask hides, whose states are then zeros.
    whole_encoders: replace a base model of transformers that has a family, within the module, by a `PackedModel`.
        On a GPU, nothing else is replaced, and it keeps the model's own dtype.
    """
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    replacer = _Replacer(dtype, _input_sizes(module, sample if dtype == "int8" else None), skip_masked, whole_encoders)
    replaced = replace_modules(module, replacer.replacement_for)
    if _has_matrices(module):
        replacer.left[""] = f"{type(module).__name__} (it is the module itself)"
    packed = [{isinstance(child, PackedLayer) for child in each.children()} for each in module.modules()]
    packs_layers = {True} in packed and {True, False} not in packed
    packs_model = any(isinstance(each, PackedModel) for each in module.modules())
    report = Acceleration(tuple(replaced), replacer.left, packs_batches=packs_layers or packs_model)
    logger.info("%s: %s", type(module).__name__, report)
    return report


class _LockedBackend(CpuBackend):
    """A user's module may be called from any thread."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(dtype, torch.get_num_threads())
        self.lock = threading.Lock()

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        with self.lock:
            return super().multiply(x.detach(), matrix)

    def lookup(self, tokens: Tensor, table: Matrix) -> Tensor:
        with self.lock:
            return super().lookup(tokens, table)


class _Replacer:
    def __init__(self, dtype: str, input_sizes: InputSizes, skip_masked: bool, whole_encoders: bool) -> None:
        self._takes_models = whole_encoders
        self.left: dict[str, str] = {}
        self._rounds = dtype == "int8"
        self._input_sizes = input_sizes
        self._dtype = fastest(torch.float16) if dtype in ("auto", "int8") else getattr(torch, dtype)
        self._masks = encoder_layers.Masks(skip_masked)

    @cached_property
    def _backend(self) -> _LockedBackend:
        """A module on a GPU does without, and so without compiling its kernels."""
        return _LockedBackend(self._dtype)

    def replacement_for(self, name: str, module: nn.Module) -> nn.Module:
        if isinstance(module, PackedLinear | PackedLayer | PackedModel):
            return module
        is_on_cpu = _is_on_cpu(module)
        replacement = self._replacement(name, module) if is_on_cpu else self._on_gpu(module)
        if replacement is None:
            if _has_matrices(module):
                self.left[name] = f"{type(module).__name__} ({_why_left(module, is_on_cpu)})"
            return module
        replacement.register_state_dict_pre_hook(_refuse_state_dict)
        replacement.register_load_state_dict_pre_hook(_refuse_state_dict)
        return replacement

    def _replacement(self, name: str, module: Any) -> nn.Module | None:
        backend = self._backend
        if self._takes_models and (program := encoder_models.program_of(module)):
            loaded = self._load(program, module, prefix="model.")
            packed = PackedModel(module, backend.compile_encoder(loaded), backend.lock)
            if packed.pooler is not None:
                replace_modules(packed.pooler, self.replacement_for)
            return packed
        if names := encoder_layers.names_of(module):
            loaded = self._load(encoder_layers.record(module, names), module)
            original: type = type(module)
            packed_class = encoder_layers.packed_class(original)
            return packed_class(
                backend.compile_encoder(loaded), loaded.program.values[-1].width, names, self._masks, backend.lock
            )
        if is_linear(module) and not is_altered(module):
            weight = _weight(module)
            matrix = self._matrix([weight], module, may_round=not is_sensitive(name, module))
            return PackedLinear(PackedMatrix(matrix, backend, weight, weight.device), module.bias, is_conv1d(module))
        return None

    def _on_gpu(self, module: nn.Module) -> nn.Module | None:
        """cuBLAS has its products already. What it gains is less padding, and fewer launches."""
        program = encoder_models.program_of(module) if self._takes_models else None
        return gpu_encoders.packed(module, program) if program else None

    def _load(self, program: Program, module: nn.Module, prefix: str = "") -> LoadedProgram:
        def make(stored: StoredMatrix) -> Matrix:
            first = module.get_submodule(stored.name.removeprefix(prefix))
            return self._matrix(stored.read(), first, not stored.is_table, stored.bias, stored.gate)

        return load_program(program, module.state_dict(prefix=prefix), self._backend, make)

    def _matrix(
        self,
        parts: list[Weight],
        first: nn.Module,
        may_round: bool,
        bias: Tensor | None = None,
        gate: Activation | None = None,
    ) -> Matrix:
        floats = [as_floats(part).float() for part in parts]
        parts = [*floats] if gate or len(parts) == 1 else [torch.cat(floats)]
        if self._rounds and may_round:
            parts = [*rounded(parts, BYTE, self._input_sizes.of(first, min_rows=1))]
        return self._backend.matrix(*parts, bias=bias, gate=gate)


def _refuse_state_dict(*_: object) -> None:
    """Or a file would be saved without these weights, and others be loaded past them."""
    raise RuntimeError(
        "bentobelt.accelerate has packed this module's weights, so they cannot be saved or loaded: do that before it"
    )


def _weight(linear: Any) -> Tensor:
    weight: Tensor = linear.weight.detach()
    return weight.T if is_conv1d(linear) else weight


def _is_on_cpu(module: nn.Module) -> bool:
    return all(parameter.is_cpu for parameter in module.parameters())


def _has_matrices(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _why_left(module: nn.Module, is_on_cpu: bool) -> str:
    if not is_on_cpu:
        return "it is not on the CPU"
    if is_linear(module):
        return "it has hooks"
    return "its class may compute something else" if isinstance(module, nn.Linear) else "it is not a linear layer"


def _input_sizes(module: nn.Module, sample: Callable[[], object] | None) -> InputSizes:
    sizes = InputSizes()

    def note(linear: nn.Module, args: Iterable[Tensor]) -> None:
        for x in args:
            sizes.note(linear, x.detach().float().reshape(-1, x.shape[-1]))

    with ExitStack() as hooks, torch.no_grad():
        for linear in filter(is_linear, module.modules()):
            hooks.enter_context(linear.register_forward_pre_hook(note))
        if sample:
            sample()
    return sizes
