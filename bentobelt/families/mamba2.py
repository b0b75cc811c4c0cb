"""Mamba-2's block, which the hybrids of several families have."""

import math
from typing import NamedTuple

from bentobelt.errors import Unsupported
from bentobelt.families.config import Config, activation_named
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


class Sizes(NamedTuple):
    heads: int
    head_dim: int
    groups: int  # of heads, which share B and C, and are normed together
    state_dim: int
    taps: int
    conv_bias: bool


def mixer(config: Config, x: Value, name: str, sizes: Sizes, activation: str, eps: float) -> Value:
    if tuple(config.time_step_limit) != (0, math.inf):
        raise Unsupported(f"its time_step_limit is {config.time_step_limit}")
    inner = sizes.heads * sizes.head_dim
    shared = sizes.groups * sizes.state_dim
    widths = [inner, inner + 2 * shared, sizes.heads]
    z, xbc, dt = ops.split(ops.linear(x, f"{name}.in_proj", sum(widths)), widths)
    xbc = ops.causal_conv(xbc, f"{name}.conv1d", sizes.taps, sizes.conv_bias, activation_named(activation))
    inputs, b, c = ops.split(xbc, [inner, shared, shared])
    gated = ops.mul(ops.ssm_scan(c, b, inputs, dt, name, sizes.state_dim), ops.activation(z, "silu"))
    normed = ops.scale(ops.rms_norm(gated, None, eps, inner // sizes.groups), f"{name}.norm.weight", inner)
    return ops.linear(normed, f"{name}.out_proj", x.width)
