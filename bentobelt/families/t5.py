"""T5, and mT5: an encoder and a decoder with RMS norms, unscaled scores, and a bias by relative position."""

import math
from dataclasses import dataclass

import torch

from bentobelt.families.config import Config, activation_named
from bentobelt.graph import ops
from bentobelt.graph.nodes import Parameter, Value


@dataclass(frozen=True)
class Buckets:
    """Near positions have a bucket each, and further ones share theirs on a logarithmic scale."""

    reach: int
    both_ways: bool

    def __call__(self, table: torch.Tensor) -> torch.Tensor:
        """From [buckets, heads] to the form of `ops.attend`."""
        count = len(table) // 2 if self.both_ways else len(table)
        offsets = torch.arange(-self.reach, self.reach + 1)
        distances = offsets.abs() if self.both_ways else (-offsets).clamp(min=0)
        near = count // 2
        further = (distances.clamp(min=near) / near).log() / math.log(self.reach / near) * (count - near)
        buckets = torch.where(distances < near, distances, (near + further.long()).clamp(max=count - 1))
        return table[buckets + count * (offsets > 0) * self.both_ways].T


def position_bias(config: Config, stack: str) -> Parameter:
    """All layers have the first one's."""
    return Parameter(
        f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        (config.relative_attention_num_buckets, config.num_heads),
        prepare=Buckets(config.relative_attention_max_distance, both_ways=stack == "encoder"),
    )


def norm(config: Config, x: Value, name: str) -> Value:
    return ops.rms_norm(x, f"{name}.layer_norm", config.layer_norm_epsilon)


def project(config: Config, x: Value, name: str, parts: str) -> list[Value]:
    return [ops.linear(x, f"{name}.{part}", config.num_heads * config.d_kv) for part in parts]


def mlp(config: Config, x: Value, layer: str) -> Value:
    name = f"{layer}.DenseReluDense"
    normed = norm(config, x, layer)
    first = ops.linear(normed, f"{name}.wi_0" if config.is_gated_act else f"{name}.wi", config.d_ff)
    hidden = ops.activation(first, activation_named(config.dense_act_fn))
    if config.is_gated_act:
        hidden = ops.mul(hidden, ops.linear(normed, f"{name}.wi_1", config.d_ff))
    return ops.add(x, ops.linear(hidden, f"{name}.wo", x.width))


def encoder(config: Config) -> Value:
    x = ops.embed("shared", config.vocab_size, config.d_model)
    for index in range(config.num_layers):
        layer = f"encoder.block.{index}.layer"
        queries, keys, values = project(config, norm(config, x, f"{layer}.0"), f"{layer}.0.SelfAttention", "qkv")
        attended = ops.attend_within(queries, keys, values, config.d_kv, 1.0, position_bias(config, "encoder"))
        x = mlp(config, ops.add(x, ops.linear(attended, f"{layer}.0.SelfAttention.o", x.width)), f"{layer}.1")
    return ops.rms_norm(x, "encoder.final_layer_norm", config.layer_norm_epsilon)


def model(config: Config) -> Value:
    source = encoder(config)
    bias = position_bias(config, "decoder")
    x = ops.embed("shared", config.vocab_size, config.d_model)
    for index in range(config.num_decoder_layers):
        layer = f"decoder.block.{index}.layer"
        queries, keys, values = project(config, norm(config, x, f"{layer}.0"), f"{layer}.0.SelfAttention", "qkv")
        own = ops.attend(queries, keys, values, config.d_kv, 1.0, cache_name=layer, bias=bias)
        x = ops.add(x, ops.linear(own, f"{layer}.0.SelfAttention.o", x.width))
        (queries,) = project(config, norm(config, x, f"{layer}.1"), f"{layer}.1.EncDecAttention", "q")
        keys, values = project(config, source, f"{layer}.1.EncDecAttention", "kv")
        across = ops.attend_across(queries, keys, values, own)
        x = mlp(config, ops.add(x, ops.linear(across, f"{layer}.1.EncDecAttention.o", x.width)), f"{layer}.2")
    scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1.0
    x = ops.rms_norm(x, "decoder.final_layer_norm", config.layer_norm_epsilon, scale=scale)
    return ops.head(x, "lm_head", config.vocab_size, tied_to="shared")
