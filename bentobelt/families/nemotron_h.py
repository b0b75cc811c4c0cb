"""Nemotron-H: a layer is one norm, and one of Mamba-2, attention without positions, an MLP or experts."""

from collections.abc import Callable

from bentobelt.errors import Unsupported
from bentobelt.families import blocks, deepseek_v3, mamba2
from bentobelt.families.config import Config, activation_named
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value

EMBEDDING = "model.embeddings"
DRAFT_LAYERS = ["full_attention", "moe"]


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


def layer(config: Config, x: Value, name: str, layer_type: str) -> Value:
    normed = ops.rms_norm(x, f"{name}.norm", config.layer_norm_epsilon)
    return ops.add(x, MIXERS[layer_type](config, normed, f"{name}.mixer"))


def model(config: Config) -> Value:
    x = ops.embed(EMBEDDING, config.vocab_size, config.hidden_size)
    for index, layer_type in enumerate(config.layer_types):
        x = layer(config, x, f"model.layers.{index}", layer_type)
    return blocks.head(config, ops.rms_norm(x, "model.norm_f", config.layer_norm_epsilon), EMBEDDING)


def draft_head(config: Config, embedded: Value, hidden: Value) -> Value:
    if config.mtp_layers_block_type != DRAFT_LAYERS:
        raise Unsupported("its draft head is not one layer of attention and one of experts")
    x = blocks.draft_input(embedded, hidden, "mtp.layers.0", config.layer_norm_epsilon)
    for index, layer_type in enumerate(DRAFT_LAYERS):
        x = layer(config, x, f"mtp.layers.{index}", layer_type)
    return ops.rms_norm(x, "mtp.layers.1.final_layernorm", config.layer_norm_epsilon)
