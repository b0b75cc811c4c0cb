"""Gemma 4: heads whose width depends on the layer, and scores that are not scaled.

The small ones have an embedding for each layer, and last layers that read the caches of earlier ones. In the large
ones, a full layer's values come from its keys' projection. One has experts beside its MLP.
"""

from bentobelt.errors import Unsupported
from bentobelt.families import blocks
from bentobelt.families.config import Config, activation_named, rotary_of, window_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Parameter, Router, Value


def norm(config: Config, x: Value, name: str | None, size: int = 0) -> Value:
    return ops.rms_norm(x, name, config.rms_norm_eps, size)


def attention(config: Config, x: Value, name: str, index: int, latest: dict[str, Value]) -> Value:
    """`latest` has the last attention of each type of layer that has a cache of its own."""
    layer_type = config.layer_types[index]
    own = config.per_layer_config[index]
    dim = own.head_dim
    rotary = rotary_of(own, index)
    window = window_of(config, index)
    queries = ops.linear(x, f"{name}.q_proj", config.num_attention_heads * dim)
    queries = ops.rope(norm(config, queries, f"{name}.q_norm", dim), dim, rotary)
    if shares_cache(config, index):
        attended = ops.attend_again(queries, latest[layer_type])
    else:
        keys = values = ops.linear(x, f"{name}.k_proj", own.num_key_value_heads * dim)
        if window or not config.attention_k_eq_v:
            values = ops.linear(x, f"{name}.v_proj", keys.width)
        keys = ops.rope(norm(config, keys, f"{name}.k_norm", dim), dim, rotary)
        attended = ops.attend(queries, keys, norm(config, values, None, dim), dim, 1.0, window, cache_name=name)
        latest[layer_type] = attended
    return ops.linear(attended, f"{name}.o_proj", config.hidden_size)


def shares_cache(config: Config, index: int) -> bool:
    if config.num_kv_shared_layers >= config.num_hidden_layers:
        raise Unsupported("it is a draft model, which reads another model's cache")
    return bool(index >= config.num_hidden_layers - config.num_kv_shared_layers)


def feed_forward(config: Config, x: Value, layer: str, index: int) -> Value:
    width = config.intermediate_size * (2 if config.use_double_wide_mlp and shares_cache(config, index) else 1)
    normed = norm(config, x, f"{layer}.pre_feedforward_layernorm")
    fed = blocks.gated_mlp(config, normed, f"{layer}.mlp", config.hidden_activation, width)
    if not getattr(config, "enable_moe_block", False):
        return fed
    for_router = ops.rms_norm(x, None, config.rms_norm_eps, scale=x.width**-0.5)
    for_router = ops.scale(for_router, f"{layer}.router.scale", x.width)
    scales = Parameter(f"{layer}.router.per_expert_scale", (config.num_experts,))
    router = Router(config.top_k_experts, expert_scales=scales)
    routing = blocks.route(for_router, f"{layer}.router.proj", config.num_experts, router)
    normed = norm(config, x, f"{layer}.pre_feedforward_layernorm_2")
    mixed = blocks.gated_experts(
        normed, routing, f"{layer}.experts", config.moe_intermediate_size, config.hidden_activation
    )
    fed = norm(config, fed, f"{layer}.post_feedforward_layernorm_1")
    return ops.add(fed, norm(config, mixed, f"{layer}.post_feedforward_layernorm_2"))


def per_layer_inputs(config: Config, x: Value) -> list[Value]:
    """The sum of a second embedding and a projection of the first, over the root of 2."""
    size = getattr(config, "hidden_size_per_layer_input", 0)
    if not size:
        return []
    if config.vocab_size_per_layer_input < config.vocab_size:
        raise Unsupported("some of its tokens have no embeddings for each layer")
    width = size * config.num_hidden_layers
    embedded = ops.embed("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, width, (size / 2) ** 0.5)
    projected = ops.linear(x, "model.per_layer_model_projection", width)
    eps = config.rms_norm_eps * x.width  # in place of dividing the projection by the root of that width
    projected = ops.rms_norm(projected, "model.per_layer_projection_norm", eps, size, scale=0.5**0.5)
    return ops.split(ops.add(projected, embedded), [size] * config.num_hidden_layers)


def model(config: Config) -> Value:
    x = blocks.embed(config, config.hidden_size**0.5)
    inputs = per_layer_inputs(config, x)
    latest: dict[str, Value] = {}
    for index in range(config.num_hidden_layers):
        name = f"model.layers.{index}"
        attended = attention(config, norm(config, x, f"{name}.input_layernorm"), f"{name}.self_attn", index, latest)
        x = ops.add(x, norm(config, attended, f"{name}.post_attention_layernorm"))
        x = ops.add(x, norm(config, feed_forward(config, x, name, index), f"{name}.post_feedforward_layernorm"))
        if inputs:
            gate = ops.linear(x, f"{name}.per_layer_input_gate", inputs[index].width)
            gated = ops.mul(ops.activation(gate, activation_named(config.hidden_activation)), inputs[index])
            projected = ops.linear(gated, f"{name}.per_layer_projection", x.width)
            x = ops.add(x, norm(config, projected, f"{name}.post_per_layer_input_norm"))
        x = ops.scale(x, f"{name}.layer_scalar", 1)
    return ops.softcap(blocks.head(config, norm(config, x, "model.norm")), config.final_logit_softcapping)
