"""A stack of matrices, such as a layer's experts have, in whichever way a checkpoint holds it.

The stack "mlp.experts.up_proj" may be matrices `mlp.experts.N.up_proj.weight`, or one tensor of its own name. Gates and
ups may be the two halves of `gate_up_proj` in either way, or alternate in it, and one tensor may be transposed.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from bentobelt.checkpoints.source import Source
from bentobelt.graph.nodes import Module
from bentobelt.quantized import Weight, as_floats, join_alike

HALVES = ("gate_proj", "up_proj")
BOTH = "gate_up_proj"
HEAD_STACKS = ("k_b_proj", "v_b_proj")  # of latent attention. They may be the two parts of each head of `kv_b_proj`


def stack_reader(module: Module, source: Source) -> Callable[[], Weight]:
    """It gives [experts * outputs, inputs]. Experts that are quantized in different ways become float32."""
    owner, _, part = module.name.rpartition(".")
    if matrix_name(module, 0) in source:
        return _apart(module, source)
    if part in HEAD_STACKS:
        return _of_heads(module, source, f"{owner}.kv_b_proj.weight", is_key=part == HEAD_STACKS[0])
    if part not in HALVES or module.name in source:
        return _whole(module, source)
    both = module._replace(name=f"{owner}.{BOTH}", outputs=2 * module.outputs)
    read_both = stack_reader(both, source)
    return lambda: read_both()[_half(module, source)]


def matrix_name(module: Module, number: int) -> str:
    """Of one of its matrices, where those are stored apart."""
    owner, _, part = module.name.rpartition(".")
    return f"{module.name}.{number}.weight" if part in HEAD_STACKS else f"{owner}.{number}.{part}.weight"


def stack_bias(module: Module, source: Source) -> Tensor | None:
    """[experts * outputs], if the checkpoint has one."""
    owner, _, part = module.name.rpartition(".")
    if f"{owner}.0.{part}.bias" in source:
        names = [f"{owner}.{expert}.{part}.bias" for expert in range(module.experts)]
        return torch.cat([source.floats(name, [module.outputs]) for name in names])
    if f"{module.name}_bias" in source:
        return source.floats(f"{module.name}_bias", [module.experts, module.outputs]).flatten()
    if part in HALVES and f"{owner}.{BOTH}_bias" in source:
        both = source.floats(f"{owner}.{BOTH}_bias", [module.experts, 2 * module.outputs])
        return both.flatten()[_half(module, source)]
    return None


def _apart(module: Module, source: Source) -> Callable[[], Weight]:
    shape = (module.outputs, module.inputs)
    readers = [source.matrix_reader(matrix_name(module, expert), shape) for expert in range(module.experts)]

    def read() -> Weight:
        first, *others = join_alike([reader() for reader in readers])
        return torch.cat([as_floats(each).float() for each in (first, *others)]) if others else first

    return read


def _whole(module: Module, source: Source) -> Callable[[], Weight]:
    source.stored_name(module.name)

    def read() -> Weight:
        if _is_transposed(module, source):
            return source.stack(module.name, (module.experts, module.inputs, module.outputs)).mT.flatten(0, 1)
        return source.stack(module.name, (module.experts, module.outputs, module.inputs)).flatten(0, 1)

    return read


def _is_transposed(module: Module, source: Source) -> bool:
    """A square one is as the other stack of its experts is, which cannot be square too."""
    owner, _, part = module.name.rpartition(".")
    other = f"{owner}.{'down_proj' if part == BOTH else BOTH}"
    telling = other if module.outputs == module.inputs and other in source else module.name
    rows = source.stack_shape(telling)[1:2]
    if telling == module.name:
        return rows != (module.outputs,)
    return rows != ((module.inputs,) if part == BOTH else (2 * module.inputs,))


def _half(module: Module, source: Source) -> Tensor:
    """Its rows among those of gates and ups. They alternate only in gpt-oss, whose experts alone have such biases."""
    owner, _, part = module.name.rpartition(".")
    rows = torch.arange(2 * module.experts * module.outputs)
    if f"{owner}.{BOTH}_bias" in source:
        return rows[HALVES.index(part) :: 2]
    return rows.view(module.experts, 2, -1)[:, HALVES.index(part)].flatten()


def _of_heads(module: Module, source: Source, name: str, is_key: bool) -> Callable[[], Weight]:
    """Each head has the rows for its key, which are applied to a query the other way round, and then its value's."""
    source.stored_name(name)
    rank, own = (module.outputs, module.inputs) if is_key else (module.inputs, module.outputs)

    def read() -> Weight:
        size = max(own, source.stack_shape(name)[0] // module.experts)
        weight = source.matrix_reader(name, (module.experts * size, rank))()
        rows = torch.arange(module.experts * size).view(module.experts, size)
        if is_key:
            return as_floats(weight[rows[:, :own].flatten()]).view(module.experts, own, rank).mT.flatten(0, 1)
        return weight[rows[:, -own:].flatten()]

    return read
