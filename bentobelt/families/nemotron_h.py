"""Nemotron-H: a layer is one norm, and one of Mamba-2, attention without positions, an MLP or experts."""

from collections.abc import Callable

from bentobelt.families import blocks, deepseek_v3, mamba2
from bentobelt.families.config import Config, activation_named
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value

EMBEDDING = "model.embeddings"


def mamba(config: Config, x: Value, name: str) -> Value:
    sizes = mamba2.Sizes(
        heads=config.mamba_num_heads,
        head_dim=config.mamba_head_dim,
        groups=config.n_groups,
        state_dim=config.ssm_state_size,
        taps=config.conv_kernel,
        conv_bias=config.use_conv_bias,
    )
    return mamba2.mixer(config, x, name, sizes, config.mamba_hidden_act, config.layer_norm_epsilon)


def attention(config: Config, x: Value, name: str) -> Value:
    return blocks.attention(config, *blocks.project_qkv(config, x, name), name, rotary=None)


def mlp(config: Config, x: Value, name: str, width: int = 0) -> Value:
    up = ops.linear(x, f"{name}.up_proj", width or config.intermediate_size)
    return ops.linear(ops.activation(up, activation_named(config.mlp_hidden_act)), f"{name}.down_proj", x.width)


def experts(config: Config, x: Value, name: str) -> Value:
    """They may work in a narrower space than the shared one does."""
    routing = deepseek_v3.route(config, x, f"{name}.gate")
    latent = ops.linear(x, f"{name}.fc1_latent_proj", config.moe_latent_size) if config.moe_latent_size else x
    up = ops.expert_linear(latent, routing, f"{name}.experts.up_proj", config.moe_intermediate_size)
    up = ops.activation(up, activation_named(config.mlp_hidden_act))
    down = ops.expert_linear(up, routing, f"{name}.experts.down_proj", latent.width, apart=True)
    mixed = ops.weighted_sum(down, routing)
    if config.moe_latent_size:
        mixed = ops.linear(mixed, f"{name}.fc2_latent_proj", x.width)
    return ops.add(mixed, mlp(config, x, f"{name}.shared_experts", config.moe_shared_expert_intermediate_size))


MIXERS: dict[str, Callable[[Config, Value, str], Value]] = {
    "linear_attention": mamba,
    "full_attention": attention,
    "mlp": mlp,
    "moe": experts,
}


def model(config: Config) -> Value:
    x = ops.embed(EMBEDDING, config.vocab_size, config.hidden_size)
    for index, layer_type in enumerate(config.layer_types):
        name = f"model.layers.{index}"
        normed = ops.rms_norm(x, f"{name}.norm", config.layer_norm_epsilon)
        x = ops.add(x, MIXERS[layer_type](config, normed, f"{name}.mixer"))
    return blocks.head(config, ops.rms_norm(x, "model.norm_f", config.layer_norm_epsilon), EMBEDDING)
