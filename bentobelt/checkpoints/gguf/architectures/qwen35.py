"""Qwen3.5 and Qwen3-Next, in which most layers are a gated delta net. Both are given Qwen3.5's projections."""

from typing import NamedTuple

from bentobelt.checkpoints.gguf.architectures import configs, parts, qwen
from bentobelt.checkpoints.gguf.index import Conversion, Order, Strided
from bentobelt.checkpoints.gguf.layout import Config, Layout, Place, Places, within
from bentobelt.checkpoints.gguf.source import Source

DRAFT_ENDS = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")


class DeltaNet(NamedTuple):
    hidden: int
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int
    is_tiled: bool  # value head h uses key head h % key_heads, where transformers has h // ratio

    @property
    def ratio(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.values

    def value_order(self, width: int, start: int = 0) -> Order:
        """Of a tensor with `width` rows for each value head, after `start` others."""
        if not self.is_tiled or self.ratio == 1:
            return ()
        heads = Strided(start, (self.key_heads, self.ratio, width), (width, self.key_heads * width, 1))
        return (Strided(0, (start,), (1,)), heads)

    def channel_order(self) -> Order:
        return self.value_order(self.value_dim, start=self.channels - self.values)

    def ungrouped(self, *widths: int) -> list[Strided]:
        """The rows of each part of a tensor that has, for one key head after another, parts of these widths."""
        return [
            Strided(sum(widths[:part]), (self.key_heads, width), (sum(widths), 1)) for part, width in enumerate(widths)
        ]


def qwen35(source: Source) -> Layout:
    net = _delta_net(source, is_tiled=True)
    config = _config(source, net) | {"intermediate_size": source.size("feed_forward_length")}
    delta_net = _qkv_and_z(net) + _b_and_a(net) + _recurrence(net)
    return _layout("qwen3_5_text", "Qwen3_5ForCausalLM", config, delta_net, parts.dense_mlp(config))


def qwen35moe(source: Source) -> Layout:
    net = _delta_net(source, is_tiled=True)
    return _with_experts(source, net, _qkv_and_z(net) + _b_and_a(net))


def qwen3next(source: Source) -> Layout:
    net = _delta_net(source, is_tiled=False)
    is_grouped = source.any_layer_has("ssm_in.weight")  # in early files
    qkv_and_z = _grouped_qkv_and_z(net) if is_grouped else _qkv_and_z(net)
    return _with_experts(source, net, qkv_and_z + _grouped_b_and_a(net))


def _with_experts(source: Source, net: DeltaNet, projections: Places) -> Layout:
    source.metadata.ignore("feed_forward_length")
    shared = source.metadata.whole("expert_shared_feed_forward_length")
    config = _config(source, net) | qwen.experts_config(source) | {"shared_expert_intermediate_size": shared}
    mlp = [
        *qwen.routed_experts(config),
        *parts.mlp(net.hidden, shared, "mlp.shared_expert", suffix="_shexp"),
        *parts.linear("ffn_gate_inp_shexp", "mlp.shared_expert_gate", (1, net.hidden)),
    ]
    return _layout("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", config, projections + _recurrence(net), mlp)


def _delta_net(source: Source, is_tiled: bool) -> DeltaNet:
    """Its sizes are under Mamba's keys."""
    metadata = source.metadata
    key_heads = metadata.whole("ssm.group_count")
    value_heads = metadata.whole("ssm.time_step_rank")
    value_dim, left_over = divmod(metadata.whole("ssm.inner_size"), value_heads)
    if left_over or value_heads % key_heads:
        raise metadata.refusal("ssm.time_step_rank")
    hidden = metadata.whole("embedding_length")
    key_dim = metadata.whole("ssm.state_size")
    return DeltaNet(hidden, key_heads, key_dim, value_heads, value_dim, metadata.whole("ssm.conv_kernel"), is_tiled)


def _config(source: Source, net: DeltaNet) -> Config:
    source.metadata.ignore(*qwen.FOR_IMAGES)
    period = source.metadata.whole("full_attention_interval", 4)
    is_linear = [(layer + 1) % period for layer in range(source.layers)]
    if source.metadata.has("attention.recurrent_layers"):
        is_linear = source.by_layer("attention.recurrent_layers")
    config = configs.outline(source) | configs.heads(source)
    return config | {
        "rms_norm_eps": configs.epsilon(source),
        "rope_parameters": configs.rope(source, config["head_dim"], may_rotate_part=True),
        "layer_types": [configs.LINEAR if each else configs.FULL for each in is_linear],
        "linear_num_key_heads": net.key_heads,
        "linear_key_head_dim": net.key_dim,
        "linear_num_value_heads": net.value_heads,
        "linear_value_head_dim": net.value_dim,
        "linear_conv_kernel_dim": net.taps,
    }


def _layout(model_type: str, class_name: str, config: Config, delta_net: Places, mlp: Places) -> Layout:
    norms = parts.norms(parts.POST_ATTENTION_NORMS, config["hidden_size"], parts.ONE_ADDED)
    attention = parts.attention(config, gated=True) + parts.norms(parts.HEAD_NORMS, config["head_dim"], parts.ONE_ADDED)
    layers = [norms + (attention if kind == configs.FULL else delta_net) + mlp for kind in config["layer_types"]]
    ends = parts.draft_ends(config["hidden_size"], DRAFT_ENDS, parts.ONE_ADDED)
    draft_head = within("mtp", ends + within("layers.0", norms + attention + mlp))
    return Layout(model_type, class_name, config, parts.outside_layers(config, parts.ONE_ADDED), layers, draft_head)


def _recurrence(net: DeltaNet) -> Places:
    """All of the delta net that comes after its projections."""
    heads = net.value_order(1)
    convolution = Conversion(rows=net.channel_order(), original_shape=(net.channels, 1, net.taps))
    output = Conversion(columns=net.value_order(net.value_dim))
    return [
        Place("ssm_conv1d.weight", "linear_attn.conv1d.weight", (net.channels, net.taps), convolution),
        Place("ssm_a", "linear_attn.A_log", (net.value_heads,), Conversion(rows=heads, is_negated_exp=True)),
        Place("ssm_dt.bias", "linear_attn.dt_bias", (net.value_heads,), Conversion(rows=heads)),
        Place("ssm_norm.weight", "linear_attn.norm.weight", (net.value_dim,)),
        Place("ssm_out.weight", "linear_attn.out_proj.weight", (net.hidden, net.values), output),
    ]


def _qkv_and_z(net: DeltaNet) -> Places:
    return [
        _projection(net, "attn_qkv", "qkv", net.channels, net.channel_order()),
        _projection(net, "attn_gate", "z", net.values, net.value_order(net.value_dim)),
    ]


def _b_and_a(net: DeltaNet) -> Places:
    return [
        _projection(net, "ssm_beta", "b", net.value_heads, net.value_order(1)),
        _projection(net, "ssm_alpha", "a", net.value_heads, net.value_order(1)),
    ]


def _grouped_qkv_and_z(net: DeltaNet) -> Places:
    q, k, v, z = net.ungrouped(net.key_dim, net.key_dim, net.ratio * net.value_dim, net.ratio * net.value_dim)
    rows = net.channels + net.values
    return [_projection(net, "ssm_in", "qkv", rows, (q, k, v)), _projection(net, "ssm_in", "z", rows, (z,))]


def _grouped_b_and_a(net: DeltaNet) -> Places:
    b, a = net.ungrouped(net.ratio, net.ratio)
    rows = 2 * net.value_heads
    return [_projection(net, "ssm_ba", "b", rows, (b,)), _projection(net, "ssm_ba", "a", rows, (a,))]


def _projection(net: DeltaNet, tensor: str, letters: str, rows: int, order: Order) -> Place:
    name = f"linear_attn.in_proj_{letters}.weight"
    return Place(f"{tensor}.weight", name, (rows, net.hidden), Conversion(rows=order))
