"""Qwen3.5: layers of gated delta net, with some of gated attention between them. Norms use 1 + their weight."""

from collections.abc import Callable
from typing import NamedTuple

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, activation_named, head_dim, rotary_of
from bentobelt.families.gemma import norm
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value

L2_EPS = 1e-6


class Projections(NamedTuple):
    qkv: Value
    z: Value
    beta: Value
    dt: Value


Project = Callable[[Config, Value, str], Projections]


def project(config: Config, x: Value, name: str) -> Projections:
    heads = config.linear_num_value_heads
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    return Projections(
        qkv=ops.linear(x, f"{name}.in_proj_qkv", 2 * keys + values),
        z=ops.linear(x, f"{name}.in_proj_z", values),
        beta=ops.linear(x, f"{name}.in_proj_b", heads, exact=True),
        dt=ops.linear(x, f"{name}.in_proj_a", heads, exact=True),
    )


def delta_net(config: Config, projected: Projections, name: str) -> Value:
    qkv, z, beta, dt = projected
    dim = config.linear_key_head_dim
    keys = config.linear_num_key_heads * dim
    activation = activation_named(config.hidden_act)
    qkv = ops.causal_conv(qkv, f"{name}.conv1d", config.linear_conv_kernel_dim, bias=False, activation=activation)
    q, k, v = ops.split(qkv, [keys, keys, z.width])
    # A head of length 1 has a root mean square of 1 / sqrt(dim). Queries are scaled by that once more.
    q = ops.rms_norm(q, None, L2_EPS / dim, dim, scale=1 / dim)
    k = ops.rms_norm(k, None, L2_EPS / dim, dim, scale=dim**-0.5)
    mixed = ops.gated_delta(q, k, v, dt, beta, name, dim)
    mixed = ops.rms_norm(mixed, f"{name}.norm", config.rms_norm_eps, config.linear_value_head_dim)
    return ops.linear(ops.mul(mixed, ops.activation(z, "silu")), f"{name}.out_proj", config.hidden_size)


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    dim = head_dim(config)
    halves = [range(dim), range(dim, 2 * dim)]
    queries, gate = ops.linear_by_head(x, f"{name}.q_proj", config.num_attention_heads, halves)
    keys = ops.linear(x, f"{name}.k_proj", config.num_key_value_heads * dim)
    values = ops.linear(x, f"{name}.v_proj", config.num_key_value_heads * dim)
    queries = norm(config, queries, f"{name}.q_norm", dim)
    keys = norm(config, keys, f"{name}.k_norm", dim)
    return blocks.attention(config, queries, keys, values, name, rotary_of(config, index, partial=True), gate=gate)


def layer(config: Config, x: Value, name: str, index: int, mlp: llama.Block, project: Project | None) -> Value:
    """Of delta net if it has a way to `project`, and otherwise of attention."""
    normed = norm(config, x, f"{name}.input_layernorm")
    if project:
        x = ops.add(x, delta_net(config, project(config, normed, f"{name}.linear_attn"), f"{name}.linear_attn"))
    else:
        x = ops.add(x, attention(config, normed, f"{name}.self_attn", index))
    return ops.add(x, mlp(config, norm(config, x, f"{name}.post_attention_layernorm"), f"{name}.mlp", index))


def model(config: Config, mlp: llama.Block = llama.mlp, project: Project = project) -> Value:
    x = blocks.embed(config)
    for index, layer_type in enumerate(config.layer_types):
        x = layer(config, x, f"model.layers.{index}", index, mlp, project if layer_type == "linear_attention" else None)
    return blocks.head(config, norm(config, x, "model.norm"))


def draft_head(config: Config, embedded: Value, hidden: Value, mlp: llama.Block = llama.mlp) -> Value:
    """One layer of gated attention, which is built as the model's last is."""
    both = ops.join(norm(config, embedded, "mtp.pre_fc_norm_embedding"), norm(config, hidden, "mtp.pre_fc_norm_hidden"))
    x = ops.linear(both, "mtp.fc", config.hidden_size)
    x = layer(config, x, "mtp.layers.0", len(config.layer_types) - 1, mlp, project=None)
    return norm(config, x, "mtp.norm")
