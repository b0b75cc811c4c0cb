"""DeepSeek V3 and GLM-4.7-Flash: latent attention, and experts beside shared ones after the first layers.

`kv_b_proj` would expand the latent to each head's key and value. Its first half is applied to the queries instead, and
its second to what they have attended to, so only the latent is cached.
"""

import math

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, rotary_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Parameter, Router, Value

LATENT_EPS = 1e-6


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    heads = config.num_attention_heads
    rank = config.kv_lora_rank
    plain = config.qk_nope_head_dim
    rotated = config.qk_rope_head_dim
    rotary = rotary_of(config, 0)

    def in_halves(start: int) -> list[int]:
        """Neighbours are rotated together, where `ops.rope` takes one from each half."""
        rows = list(range(start, start + rotated))
        return rows[0::2] + rows[1::2] if config.rope_interleave else rows

    source, projection = x, "q_proj"
    if config.q_lora_rank:
        low = ops.linear(x, f"{name}.q_a_proj", config.q_lora_rank)
        source, projection = ops.rms_norm(low, f"{name}.q_a_layernorm", LATENT_EPS), "q_b_proj"
    q_plain, q_rotated = ops.linear_by_head(source, f"{name}.{projection}", heads, [range(plain), in_halves(plain)])
    latent, k_rotated = ops.linear_by_head(x, f"{name}.kv_a_proj_with_mqa", 1, [range(rank), in_halves(rank)])
    q_latent = ops.head_linear(q_plain, f"{name}.k_b_proj", heads, rank)
    queries = ops.join(q_latent, ops.rope(q_rotated, rotated, rotary), heads)
    key = ops.join(ops.rms_norm(latent, f"{name}.kv_a_layernorm", LATENT_EPS), ops.rope(k_rotated, rotated, rotary))
    attended = ops.attend_latent(queries, key, rank, (plain + rotated) ** -0.5 * yarn_factor(config) ** 2)
    values = ops.head_linear(attended, f"{name}.v_b_proj", heads, config.v_head_dim)
    return ops.linear(values, f"{name}.o_proj", x.width)


def yarn_factor(config: Config) -> float:
    """Of the whole queries and keys, beside that of their rotated dims."""
    rope = config.rope_parameters
    if rope.get("rope_type", "default") == "default":
        return 1.0
    return float(1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(1, rope["factor"])))


def route(config: Config, x: Value, name: str) -> Value:
    router = Router(
        top_k=config.num_experts_per_tok,
        scoring="sigmoid",
        normalizes=config.norm_topk_prob,
        eps=1e-20,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        choice_bias=Parameter(f"{name}.e_score_correction_bias", (config.n_routed_experts,)),
    )
    return blocks.route(x, name, config.n_routed_experts, router)


def mlp(config: Config, x: Value, name: str, index: int) -> Value:
    kinds = getattr(config, "mlp_layer_types", None)
    if kinds[index] == "dense" if kinds else index < config.first_k_dense_replace:
        return blocks.gated_mlp(config, x, name)
    return experts(config, x, name, index)


def experts(config: Config, x: Value, name: str, index: int) -> Value:
    width = config.moe_intermediate_size
    routed = blocks.gated_experts(x, route(config, x, f"{name}.gate"), f"{name}.experts", width, config.hidden_act)
    if not config.n_shared_experts:
        return routed
    return ops.add(routed, blocks.gated_mlp(config, x, f"{name}.shared_experts", width=width * config.n_shared_experts))


def model(config: Config) -> Value:
    return llama.model(config, attention, mlp)


def draft_head(config: Config, embedded: Value, hidden: Value) -> Value:
    """It is stored as the layer after the last."""
    index = config.num_hidden_layers
    name = f"model.layers.{index}"
    x = llama.layer(config, blocks.draft_input(embedded, hidden, name, config.rms_norm_eps), index, attention, experts)
    return ops.rms_norm(x, f"{name}.shared_head.norm", config.rms_norm_eps)
