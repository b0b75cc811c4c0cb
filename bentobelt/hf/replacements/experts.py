"""Replacements for transformers' modules that hold all the experts of a layer, stacked."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bentobelt.checkpoints.source import Source
from bentobelt.graph.nodes import Activation
from bentobelt.hf.replacements.activations import kernel_activation
from bentobelt.hf.replacements.weight import multiply
from bentobelt.kernels.interface import Backend, Matrix
from bentobelt.kernels.stored import MakeMatrix, StoredMatrix, gate_and_up
from bentobelt.quantized import Weight

# For each stack, the ways in which files that keep experts apart name its parts.
PART_NAMES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("gate_up_proj",)),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
DENSE_CLASSES = ("Llama4TextExperts",)  # every expert is given every row, as zeros where it is not chosen


class Layout(NamedTuple):
    up: str  # the name of the first stack
    transposed: bool  # a stack is [experts, inputs, outputs]
    interleaved: bool  # gates and ups alternate
    has_bias: bool
    gate: Activation | None  # if the kernels can apply it


class Stack(NamedTuple):
    matrices: list[Matrix]
    inputs: int
    apart: bool  # whether each matrix is a gate above an up


def replacement_class(module: nn.Module) -> type["Experts"] | None:
    if type(module).__name__ in DENSE_CLASSES:
        return DenseExperts
    # These are what transformers' `use_experts_implementation` gives a class, with a promise of what it computes.
    if all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed", "_apply_gate")):
        return RoutedExperts
    return None


class Experts(nn.Module):
    """Takes the stacks out of `original`, which keeps its biases and its activation."""

    def __init__(self, original: Any, name: str, source: Source, backend: Backend, make: MakeMatrix) -> None:
        super().__init__()
        self.original = original
        self._backend = backend
        self._layout = self._layout_of(original)
        self._up = self._pack(name, self._layout.up, source, make, self._layout.gate)
        self._down = self._pack(name, "down_proj", source, make, gate=None)

    def __getattr__(self, name: str) -> Any:
        """The layer around it may read such things as `num_experts`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("original"), name)

    def _layout_of(self, original: Any) -> Layout:
        raise NotImplementedError

    def _activate(self, up: Tensor) -> Tensor:
        raise NotImplementedError

    def _run(self, expert: int, rows: Tensor) -> Tensor:
        layout = self._layout
        hidden = multiply(self._backend, rows, self._up.matrices[expert], self._up.inputs)
        if not layout.gate:
            if layout.interleaved and self._up.apart:
                hidden = torch.stack(hidden.chunk(2, -1), -1).flatten(1)
            if layout.has_bias:
                hidden += getattr(self.original, f"{layout.up}_bias")[expert]
            hidden = self._activate(hidden)
        out = multiply(self._backend, hidden, self._down.matrices[expert], self._down.inputs)
        if layout.has_bias:
            out += self.original.down_proj_bias[expert]
        return out

    def _pack(self, module: str, stack: str, source: Source, make: MakeMatrix, gate: Activation | None) -> Stack:
        shape = getattr(self.original, stack).shape
        transposed = self._layout.transposed
        count, outputs, inputs = (shape[0], shape[2], shape[1]) if transposed else shape
        part_names = next((names for names in PART_NAMES[stack] if f"{module}.0.{names[0]}.weight" in source), ())
        matrices = []
        for expert in range(count):
            readers = [
                source.matrix_reader(f"{module}.{expert}.{part}.weight", (outputs // len(part_names), inputs))
                for part in part_names
            ]
            if not part_names:
                readers = [source.expert_reader(f"{module}.{stack}", shape, expert, transposed)]
            name = f"{module}.{expert}.{stack} {outputs}x{inputs}"
            matrices.append(make(StoredMatrix(name, _parts_reader(readers, gate), gate=gate)))
        delattr(self.original, stack)
        return Stack(matrices, inputs, apart=len(part_names) == 2)


class RoutedExperts(Experts):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[rows, width], and for each row its experts and their weights. Each expert is read once."""
        top_k = top_k_index.shape[1]
        experts, order = top_k_index.flatten().sort(stable=True)
        chosen, counts = experts.unique_consecutive(return_counts=True)
        groups = hidden_states[order // top_k].split(counts.tolist())
        out = torch.cat([self._run(expert, rows) for expert, rows in zip(chosen.tolist(), groups, strict=True)])
        if getattr(self.original, "has_post_expert_norm", False):
            out = self.original._apply_post_expert_norm(out, experts)
        by_row: Tensor = out[order.argsort()].unflatten(0, (-1, top_k))
        return (by_row * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _layout_of(self, original: Any) -> Layout:
        interleaved = not getattr(original, "is_concatenated", True)
        usual_gate = original.has_gate and original._apply_gate.__name__ == "_default_apply_gate"
        fusable = usual_gate and not interleaved and not original.has_bias
        return Layout(
            up="gate_up_proj" if original.has_gate else "up_proj",
            transposed=original.is_transposed,
            interleaved=interleaved,
            has_bias=original.has_bias,
            gate=kernel_activation(original.act_fn) if fusable else None,
        )

    def _activate(self, up: Tensor) -> Tensor:
        activate: Callable[[Tensor], Tensor] = self._apply_gate if self.original.has_gate else self.act_fn
        return activate(up)


class DenseExperts(Experts):
    def forward(self, hidden_states: Tensor) -> Tensor:
        """[experts * rows, width]. Without biases, zeros give zeros, so those rows are passed over."""
        by_expert = hidden_states.reshape(len(self._up.matrices), -1, self._up.inputs)
        out = torch.zeros_like(by_expert)
        routed = by_expert.any(2)
        for expert in routed.any(1).nonzero().flatten().tolist():
            out[expert, routed[expert]] = self._run(expert, by_expert[expert, routed[expert]])
        return out.flatten(0, 1)

    def _layout_of(self, original: Any) -> Layout:
        gate = kernel_activation(original.act_fn)
        return Layout("gate_up_proj", transposed=True, interleaved=False, has_bias=False, gate=gate)

    def _activate(self, up: Tensor) -> Tensor:
        gates, ups = up.chunk(2, -1)
        activated: Tensor = self.original.act_fn(gates)
        return activated * ups


def _parts_reader(readers: list[Callable[[], Weight]], gate: Activation | None) -> Callable[[], list[Weight]]:
    def read() -> list[Weight]:
        parts = [reader() for reader in readers]
        return gate_and_up(parts) if gate else parts

    return read
