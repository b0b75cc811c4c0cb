"""Granite MoE: Granite, with experts in place of the MLP."""

from bentobelt.families import blocks, granite
from bentobelt.families.config import Config
from bentobelt.graph.nodes import Router, Value


def experts(config: Config, x: Value, layer: str, index: int) -> Value:
    routing = blocks.route(x, f"{layer}.mlp.router", config.num_local_experts, Router(config.num_experts_per_tok))
    return blocks.gated_experts(x, routing, f"{layer}.mlp.experts", config.intermediate_size, config.hidden_act)


def model(config: Config) -> Value:
    return granite.model(config, mlp=experts)
