"""gpt-oss: attention with sinks, and experts whose gates and ups are clamped."""

from bentobelt.errors import Unsupported
from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, rotary_of, window_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import QUICK_GELU_SLOPE, Router, Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    rotary = rotary_of(config, index)
    window = window_of(config, index)
    return blocks.attention(config, queries, keys, values, name, rotary, window, sinks=f"{name}.sinks")


def experts(config: Config, x: Value, name: str, index: int) -> Value:
    if config.swiglu_alpha != QUICK_GELU_SLOPE:
        raise Unsupported(f"its swiglu_alpha is {config.swiglu_alpha}")
    routing = blocks.route(x, f"{name}.router", config.num_local_experts, Router(config.num_experts_per_tok))
    gate = ops.expert_linear(x, routing, f"{name}.experts.gate_proj", config.intermediate_size)
    up = ops.expert_linear(x, routing, f"{name}.experts.up_proj", config.intermediate_size)
    limit = config.swiglu_limit
    gated = ops.mul(ops.activation(ops.clamp(gate, high=limit), "quick_gelu"), ops.clamp(up, -limit, limit, shift=1))
    down = ops.expert_linear(gated, routing, f"{name}.experts.down_proj", x.width, apart=True)
    return ops.weighted_sum(down, routing)


def model(config: Config) -> Value:
    return llama.model(config, attention, experts)
