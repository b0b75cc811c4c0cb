"""Qwen3.5 with experts, beside a shared one that has a gate of its own."""

from bentobelt.families import blocks, qwen3_5, qwen3_moe
from bentobelt.families.config import Config
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def experts(config: Config, x: Value, name: str, index: int) -> Value:
    shared = blocks.gated_mlp(config, x, f"{name}.shared_expert", width=config.shared_expert_intermediate_size)
    gate = ops.activation(ops.linear(x, f"{name}.shared_expert_gate", 1, exact=True), "sigmoid")
    return ops.add(qwen3_moe.experts(config, x, name), ops.mul(shared, gate))


def model(config: Config) -> Value:
    return qwen3_5.model(config, experts)


def draft_head(config: Config, embedded: Value, hidden: Value) -> Value:
    return qwen3_5.draft_head(config, embedded, hidden, experts)
