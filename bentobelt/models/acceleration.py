"""`accelerate`: the tuned matrix products for a module of the user's own. It needs no transformers."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bentobelt.kernels.cpu.encoder import CpuEncoder
from bentobelt.kernels.cpu.products import CpuProducts
from bentobelt.kernels.cpu.weights import fastest
from bentobelt.kernels.interface import Matrix
from bentobelt.models.rounding import BYTE, rounded
from bentobelt.models.standins.encoder import PackedLayer, SharedEncoder, anatomy_of, packed_class
from bentobelt.models.standins.linear import PackedLinear, is_altered, is_conv1d, is_linear, is_sensitive
from bentobelt.models.standins.weight import PackedMatrix
from bentobelt.quantized import Weight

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
        packing = ", whole layers among them" if self.packs_batches else ""
        return f"replaced {len(self.replaced)} modules{packing}; left {reasons or 'none'}"


def accelerate(
    module: nn.Module, dtype: str = "auto", sample: Callable[[], object] | None = None, *, skip_masked: bool = False
) -> Acceleration:
    """Put the module's linear layers on the CPU's tuned kernels, in place and for inference only.

    dtype: "auto" is 16 bits, and "int8" is 8. The others are as in the setting of that name.
    sample: for int8, a function that runs the module on some typical input, which makes the rounding more exact.
    skip_masked: compute nothing for a position that the attention mask hides, whose states are then zeros.
    """
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    input_sizes = _input_sizes(module, sample) if sample and dtype == "int8" else {}
    replacer = _Replacer(dtype, input_sizes, skip_masked)
    replacer.visit_children(module, prefix="")
    if _has_matrices(module):
        replacer.left[""] = f"{type(module).__name__} (it is the module itself)"
    packs = any(isinstance(each, PackedLayer) for each in module.modules()) and not replacer.has_unpacked_layers
    report = Acceleration(tuple(replacer.replaced), replacer.left, packs)
    logger.info("%s: %s", type(module).__name__, report)
    return report


class _LockedProducts(CpuProducts):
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
    def __init__(self, dtype: str, input_sizes: Mapping[nn.Module, Tensor], skip_masked: bool) -> None:
        self.replaced: list[str] = []
        self.left: dict[str, str] = {}
        self.has_unpacked_layers = False
        self._rounds = dtype == "int8"
        self._input_sizes = input_sizes
        self._products = _LockedProducts(fastest(torch.float16) if dtype in ("auto", "int8") else getattr(torch, dtype))
        self._encoder = SharedEncoder(CpuEncoder(self._products.team), self._products.lock, skip_masked)
        self._stand_ins: dict[nn.Module, nn.Module] = {}  # a module may be in several places

    def visit_children(self, parent: nn.Module, prefix: str) -> None:
        children = {name: child for name, child in parent._modules.items() if child is not None}
        for name, child in children.items():
            if child not in self._stand_ins:
                self._stand_ins[child] = self._stand_in(prefix + name, child)
                if self._stand_ins[child] is not child:
                    self._stand_ins[child].register_state_dict_pre_hook(_refuse_state_dict)
                    self._stand_ins[child].register_load_state_dict_pre_hook(_refuse_state_dict)
            if self._stand_ins[child] is not child:
                parent.register_module(name, self._stand_ins[child].train(child.training))
                self.replaced.append(prefix + name)
        packed = {isinstance(each, PackedLayer) for each in parent.children()}
        self.has_unpacked_layers |= packed == {True, False}

    def _stand_in(self, name: str, module: Any) -> nn.Module:
        if isinstance(module, PackedLinear | PackedLayer):
            return module
        is_on_cpu = all(parameter.is_cpu for parameter in module.parameters())
        if is_on_cpu and (anatomy := anatomy_of(module)):
            original: type = type(module)
            return packed_class(original)(module, anatomy, self._joined, self._encoder)
        if is_on_cpu and is_linear(module) and not is_altered(module):
            weight = _weight(module)
            matrix = self._matrix([module], may_round=not is_sensitive(name, module))
            packed = PackedMatrix(matrix, self._products, weight, weight.device)
            return PackedLinear(packed, module.bias, is_conv1d(module))
        if _has_matrices(module):
            self.left[name] = f"{type(module).__name__} ({_why_left(module, is_on_cpu)})"
        self.visit_children(module, f"{name}.")
        left: nn.Module = module
        return left

    def _joined(self, linears: list[Any]) -> Matrix:
        return self._matrix(linears, may_round=True, bias=torch.cat([linear.bias.detach() for linear in linears]))

    def _matrix(self, linears: list[Any], may_round: bool, bias: Tensor | None = None) -> Matrix:
        parts: list[Weight] = [torch.cat([_weight(linear) for linear in linears]).float()]
        if self._rounds and may_round:
            parts = [*rounded(parts, BYTE, self._input_sizes.get(linears[0]))]
        return self._products.matrix(*parts, bias=bias)


def _refuse_state_dict(*_: object) -> None:
    """Or a file would be saved without these weights, and others be loaded past them."""
    raise RuntimeError(
        "bentobelt.accelerate has packed this module's weights, so they cannot be saved or loaded: do that before it"
    )


def _weight(linear: Any) -> Tensor:
    weight: Tensor = linear.weight.detach()
    return weight.T if is_conv1d(linear) else weight


def _has_matrices(module: nn.Module) -> bool:
    return any(parameter.ndim > 1 for parameter in module.parameters(recurse=False))


def _why_left(module: nn.Module, is_on_cpu: bool) -> str:
    if not is_on_cpu:
        return "it is not on the CPU"
    if is_linear(module):
        return "it has hooks"
    return "its class may compute something else" if isinstance(module, nn.Linear) else "it is no linear layer"


def _input_sizes(module: nn.Module, sample: Callable[[], object]) -> dict[nn.Module, Tensor]:
    """The root mean square of each input of each linear layer."""
    squares: dict[nn.Module, Tensor] = {}
    rows: Counter[nn.Module] = Counter()

    def note(linear: nn.Module, args: Iterable[Tensor]) -> None:
        for x in args:
            x = x.detach().float().reshape(-1, x.shape[-1])
            squares[linear] = x.square().sum(0) + squares.get(linear, 0)
            rows[linear] += len(x)

    hooks = [each.register_forward_pre_hook(note) for each in module.modules() if is_linear(each)]
    try:
        with torch.no_grad():
            sample()
    finally:
        for hook in hooks:
            hook.remove()
    sizes = {linear: (total / rows[linear]).sqrt() for linear, total in squares.items()}
    return {linear: each for linear, each in sizes.items() if each.isfinite().all() and each.any()}
