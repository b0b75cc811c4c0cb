"""Qwen3-Next: Qwen3.5 with experts, whose delta net has its projections in two matrices, in groups by key head."""

import itertools

from bentobelt.families import blocks, qwen3_5, qwen3_5_moe, qwen3_moe
from bentobelt.families.config import Config
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def project(config: Config, x: Value, name: str) -> qwen3_5.Projections:
    groups = config.linear_num_key_heads
    heads = config.linear_num_value_heads // groups
    keys = config.linear_key_head_dim
    values = heads * config.linear_value_head_dim
    edges = itertools.accumulate([keys, keys, values, values], initial=0)
    parts = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    q, k, v, z = ops.linear_by_head(x, f"{name}.in_proj_qkvz", groups, parts)
    beta, dt = ops.linear_by_head(x, f"{name}.in_proj_ba", groups, [range(heads), range(heads, 2 * heads)], exact=True)
    return qwen3_5.Projections(ops.join(ops.join(q, k), v), z, beta, dt)


def mlp(config: Config, x: Value, name: str, index: int) -> Value:
    if qwen3_moe.has_experts(config, index):
        return qwen3_5_moe.experts(config, x, name, index)
    return blocks.gated_mlp(config, x, name)


def model(config: Config) -> Value:
    return qwen3_5.model(config, mlp, project)


def draft_head(config: Config, embedded: Value, hidden: Value) -> Value:
    return qwen3_5.draft_head(config, embedded, hidden, mlp)
