"""LFM2-MoE: LFM2, with experts after its first layers."""

from bentobelt.families import blocks, lfm2
from bentobelt.families.config import Config
from bentobelt.graph.nodes import Parameter, Router, Value


def mlp(config: Config, x: Value, name: str, index: int) -> Value:
    if index < config.num_dense_layers:
        return blocks.gated_mlp(config, x, name, "silu", parts=lfm2.MLP_PARTS)
    router = Router(
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        normalizes=config.norm_topk_prob,
        eps=1e-6,
        scale=config.routed_scaling_factor,
        choice_bias=Parameter(f"{name}.expert_bias", (config.num_experts,)) if config.use_expert_bias else None,
    )
    routing = blocks.route(x, f"{name}.gate", config.num_experts, router)
    return blocks.gated_experts(x, routing, f"{name}.experts", config.moe_intermediate_size, "silu")


def model(config: Config) -> Value:
    return lfm2.model(config, mlp)
