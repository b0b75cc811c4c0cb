"""BART: the original transformer, with learned positions. Marian and Whisper have its layers too."""

from collections.abc import Callable
from functools import partial

import torch

from bentobelt.families.config import Config, activation_named
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Parameter, Value

EPS = 1e-5
POSITION_OFFSET = 2


def layers(
    config: Config, x: Value, source: Value | None, pre_norm: bool = False, key_bias: bool = True, caches: bool = True
) -> Value:
    """The encoder's, or with a `source` the decoder's. One that `caches` nothing has a row for each of the source's."""
    stack = "decoder" if source else "encoder"
    dim = x.width // getattr(config, f"{stack}_attention_heads")

    def project(x: Value, name: str, parts: str) -> list[Value]:
        return [ops.linear(x, f"{name}.{p}_proj", x.width, lacks_bias=p == "k" and not key_bias) for p in parts]

    def residual(x: Value, norm: str, block: Callable[[Value], Value], out: str) -> tuple[Value, Value]:
        """Returns the block's own result too."""
        result = block(ops.layer_norm(x, norm, EPS) if pre_norm else x)
        x = ops.add(x, ops.linear(result, out, x.width))
        return x if pre_norm else ops.layer_norm(x, norm, EPS), result

    def self_attention(name: str, x: Value) -> Value:
        queries, keys, values = project(x, name, "qkv")
        if source and caches:
            return ops.attend(queries, keys, values, dim, cache_name=name)
        return ops.attend_within(queries, keys, values, dim, causal=source is not None)

    def cross_attention(name: str, source: Value, own: Value, x: Value) -> Value:
        keys, values = project(source, name, "kv")
        (queries,) = project(x, name, "q")
        return (
            ops.attend_across(queries, keys, values, own) if caches else ops.attend_within(queries, keys, values, dim)
        )

    def hidden(layer: str, x: Value) -> Value:
        wide = ops.linear(x, f"{layer}.fc1", getattr(config, f"{stack}_ffn_dim"))
        return ops.activation(wide, activation_named(config.activation_function))

    for index in range(getattr(config, f"{stack}_layers")):
        layer = f"{stack}.layers.{index}"
        name = f"{layer}.self_attn"
        x, own = residual(x, f"{name}_layer_norm", partial(self_attention, name), f"{name}.out_proj")
        if source:
            name = f"{layer}.encoder_attn"
            x, _ = residual(x, f"{name}_layer_norm", partial(cross_attention, name, source, own), f"{name}.out_proj")
        x, _ = residual(x, f"{layer}.final_layer_norm", partial(hidden, layer), f"{layer}.fc2")
    return x


def tokens(config: Config) -> Value:
    return ops.embed(
        "shared", config.vocab_size, config.d_model, config.d_model**0.5 if config.scale_embedding else 1.0
    )


def zeros(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.zeros(shape)


def head(config: Config, x: Value) -> Value:
    logits = ops.head(x, "lm_head", config.vocab_size, tied_to="shared")
    return ops.shift(logits, Parameter("final_logits_bias", (1, config.vocab_size), default=zeros))


def embed(config: Config, stack: str) -> Value:
    shape = (config.max_position_embeddings + POSITION_OFFSET, config.d_model)
    positions = ops.positions(Parameter(f"{stack}.embed_positions.weight", shape), POSITION_OFFSET)
    return ops.layer_norm(ops.add(tokens(config), positions), f"{stack}.layernorm_embedding", EPS)


def model(config: Config) -> Value:
    source = layers(config, embed(config, "encoder"), None)
    return head(config, layers(config, embed(config, "decoder"), source))


def states(config: Config) -> Value:
    """As a classifier reads a text: the decoder gets it too, one token later. A row has both stacks' embeddings."""
    for_encoder, for_decoder = ops.split(nodes.Input((), 2 * config.d_model), [config.d_model] * 2)
    source = layers(config, ops.layer_norm(for_encoder, "encoder.layernorm_embedding", EPS), None)
    return layers(config, ops.layer_norm(for_decoder, "decoder.layernorm_embedding", EPS), source, caches=False)
