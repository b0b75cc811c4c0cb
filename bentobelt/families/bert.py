"""BERT and its kin. A layer is attention within a text, then an MLP. Each is added to its input, and then normed."""

from collections.abc import Callable
from typing import NamedTuple

from bentobelt.errors import Unsupported
from bentobelt.families.config import Config
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Activation, Value


class Names(NamedTuple):
    """Of a layer's modules."""

    attention: str = "attention.self"
    projections: tuple[str, ...] = ("query", "key", "value")  # within the attention
    attention_out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    mlp_in: str = "intermediate.dense"
    activation: str = "intermediate.intermediate_act_fn"
    mlp_out: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    pre_norm: bool = False  # each norm is of a block's input, and not of its sum with that

    @property
    def qkv(self) -> list[str]:
        return [f"{self.attention}.{name}" for name in self.projections]

    def under(self, layer: str) -> "Names":
        """As the whole model has them."""
        return Names._make(f"{layer}.{name}" if isinstance(name, str) else name for name in self)


DISTILBERT = Names(
    attention="attention",
    projections=("q_lin", "k_lin", "v_lin"),
    attention_out="attention.out_lin",
    attention_norm="sa_layer_norm",
    mlp_in="ffn.lin1",
    activation="ffn.activation",
    mlp_out="ffn.lin2",
    mlp_norm="output_layer_norm",
)
MPNET = Names("attention.attn", ("q", "k", "v"), "attention.attn.o", "attention.LayerNorm")
VIT = Names(
    attention="attention",
    projections=("q_proj", "k_proj", "v_proj"),
    attention_out="attention.o_proj",
    attention_norm="layernorm_before",
    mlp_in="mlp.fc1",
    activation="mlp.activation_fn",
    mlp_out="mlp.fc2",
    mlp_norm="layernorm_after",
    pre_norm=True,
)


def layer(
    x: Value, names: Names, heads: int, head_dim: int, intermediate: int, eps: float, activation: Activation = "gelu"
) -> Value:
    def attention(x: Value) -> Value:
        queries, keys, values = (ops.linear(x, name, heads * head_dim) for name in names.qkv)
        return ops.linear(ops.attend_within(queries, keys, values, head_dim), names.attention_out, x.width)

    def mlp(x: Value) -> Value:
        return ops.linear(ops.activation(ops.linear(x, names.mlp_in, intermediate), activation), names.mlp_out, x.width)

    def residual(x: Value, block: Callable[[Value], Value], norm: str) -> Value:
        if names.pre_norm:
            return ops.add(x, block(ops.layer_norm(x, norm, eps)))
        return ops.layer_norm(ops.add(x, block(x)), norm, eps)

    return residual(residual(x, attention, names.attention_norm), mlp, names.mlp_norm)


def model(config: Config) -> Value:
    """From the sum of each token's embeddings."""
    is_distilled = config.model_type == "distilbert"
    activation = config.activation if is_distilled else config.hidden_act
    if activation != "gelu" or getattr(config, "is_decoder", False):
        raise Unsupported("it is a decoder, or its activation is not gelu")
    eps = 1e-12 if is_distilled else config.layer_norm_eps
    intermediate = config.hidden_dim if is_distilled else config.intermediate_size
    heads = config.num_attention_heads
    x = ops.layer_norm(nodes.Input((), config.hidden_size), "model.embeddings.LayerNorm", eps)
    for index in range(config.num_hidden_layers):
        if is_distilled:
            names = DISTILBERT.under(f"model.transformer.layer.{index}")
        else:
            names = Names().under(f"encoder.layer.{index}")
        x = layer(x, names, heads, x.width // heads, intermediate, eps)
    return x
