"""Qwen3 MoE: Qwen3, with experts in place of the MLP in all of its layers or in some."""

from bentobelt.families import blocks, llama, qwen3
from bentobelt.families.config import Config
from bentobelt.graph.nodes import Router, Value


def has_experts(config: Config, index: int) -> bool:
    is_sparse = index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts and is_sparse)


def experts(config: Config, x: Value, name: str) -> Value:
    router = Router(config.num_experts_per_tok, normalizes=getattr(config, "norm_topk_prob", True))
    routing = blocks.route(x, f"{name}.gate", config.num_experts, router)
    return blocks.gated_experts(x, routing, f"{name}.experts", config.moe_intermediate_size, config.hidden_act)


def mlp(config: Config, x: Value, name: str, index: int) -> Value:
    return experts(config, x, name) if has_experts(config, index) else blocks.gated_mlp(config, x, name)


def model(config: Config) -> Value:
    return llama.model(config, qwen3.attention, mlp)
