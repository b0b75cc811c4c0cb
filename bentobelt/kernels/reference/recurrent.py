"""The layers that carry a state, as they are defined. `states` are one layer's: [slots, floats]."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.graph.nodes import CausalConv, Parameter, Scan
from bentobelt.kernels.batch import NO_SLOT, PackedStep
from bentobelt.kernels.reference.products import ACTIVATIONS


def conv(
    value: CausalConv, x: Tensor, states: Tensor, step: PackedStep, parameters: Mapping[Parameter, Tensor]
) -> Tensor:
    kept = value.taps - 1
    states = states[:, : value.state_size].unflatten(1, (kept, value.width))
    out = torch.zeros_like(x, dtype=torch.float32)
    for first_row, rows, slot in step.spans.tolist():
        own = slice(first_row, first_row + rows)
        inputs = torch.cat([_first_state(states, slot), x[own].float()])
        out[own] = (inputs.unfold(0, value.taps, 1) * parameters[value.weight][:, 0]).sum(2)
        for count, save in enumerate(step.saves[own].tolist(), 1):
            if save != NO_SLOT:
                states[save] = inputs[count : count + kept]
    if value.bias:
        out += parameters[value.bias]
    return (ACTIVATIONS[value.activation](out) if value.activation else out).to(x.dtype)


def scan(
    value: Scan, inputs: Sequence[Tensor], states: Tensor, step: PackedStep, parameters: Mapping[Parameter, Tensor]
) -> Tensor:
    """A state is [heads, key_dim, value_dim]."""
    heads = value.heads
    states = states[:, : value.key_dim * value.width].unflatten(1, (heads, value.key_dim, -1))
    q, k = (
        each.float().unflatten(1, (-1, 1, value.key_dim)).repeat_interleave(heads // value.key_heads, 1)
        for each in inputs[:2]
    )
    v = inputs[2].float().unflatten(1, (heads, 1, -1))
    dt = functional.softplus(inputs[3].float() + parameters[value.dt_bias])
    decays = (-parameters[value.a_log].exp() * dt).exp()[..., None, None]
    rates = (dt if value.skip else inputs[4].float().sigmoid())[..., None, None]
    out = v * parameters[value.skip][:, None, None] if value.skip else torch.zeros_like(v)
    for first_row, rows, slot in step.spans.tolist():
        state = _first_state(states, slot)
        for row in range(first_row, first_row + rows):
            state = state * decays[row]
            u = rates[row] * (v[row] if value.skip else v[row] - k[row] @ state)
            state.addcmul_(k[row].mT, u)
            out[row] += q[row] @ state
            if (save := int(step.saves[row])) != NO_SLOT:
                states[save] = state
    return out.flatten(1).to(inputs[2].dtype)


def _first_state(states: Tensor, slot: int) -> Tensor:
    return states.new_zeros(states.shape[1:]) if slot == NO_SLOT else states[slot]
