"""Granite 4: Granite, with Mamba-2 in most layers, and with any experts beside a shared MLP."""

from bentobelt.families import granite, granite_moe, mamba2
from bentobelt.families.config import Config, activation_named
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def mixer(config: Config, x: Value, layer: str, index: int) -> Value:
    if config.layer_types[index] != "linear_attention":
        return granite.attention(config, x, layer, index, rotates=config.position_embedding_type == "rope")
    sizes = mamba2.Sizes(
        heads=config.mamba_n_heads,
        head_dim=config.mamba_d_head,
        groups=config.mamba_n_groups,
        state_dim=config.mamba_d_state,
        taps=config.mamba_d_conv,
        conv_bias=config.mamba_conv_bias,
    )
    return mamba2.mixer(config, x, f"{layer}.mamba", sizes, config.hidden_act, config.rms_norm_eps)


def mlp(config: Config, x: Value, layer: str, index: int) -> Value:
    width = config.shared_intermediate_size
    gate, up = ops.split(ops.linear(x, f"{layer}.shared_mlp.input_linear", 2 * width), [width, width])
    gated = ops.mul(ops.activation(gate, activation_named(config.hidden_act)), up)
    shared = ops.linear(gated, f"{layer}.shared_mlp.output_linear", x.width)
    return ops.add(granite_moe.experts(config, x, layer, index), shared) if config.num_local_experts else shared


def model(config: Config) -> Value:
    return granite.model(config, mixer, mlp)
