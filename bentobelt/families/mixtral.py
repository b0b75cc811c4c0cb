"""Mixtral: Mistral, with experts in place of the MLP."""

from bentobelt.families import blocks, llama, mistral
from bentobelt.families.config import Config
from bentobelt.graph.nodes import Router, Value


def experts(config: Config, x: Value, name: str, index: int) -> Value:
    routing = blocks.route(x, f"{name}.gate", config.num_local_experts, Router(config.num_experts_per_tok))
    return blocks.gated_experts(x, routing, f"{name}.experts", config.intermediate_size, config.hidden_act)


def model(config: Config) -> Value:
    return llama.model(config, mistral.attention, experts)
