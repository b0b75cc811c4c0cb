"""SigLIP's encoder, which SmolVLM and Gemma 3 have: ViT's layers, on squares of one size."""

from bentobelt.families import bert
from bentobelt.families.config import Config, activation_named
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Parameter, Value

NAMES = bert.VIT._replace(
    attention="self_attn", attention_out="self_attn.out_proj", attention_norm="layer_norm1", mlp_norm="layer_norm2"
)


def encoder(config: Config) -> Value:
    width, patch, heads = config.hidden_size, config.patch_size, config.num_attention_heads
    x = ops.patch_conv(nodes.Input((), 3 * patch**2), "vision.embeddings.patch_embedding", width, (3, patch, patch))
    table = Parameter("vision.embeddings.position_embedding.weight", ((config.image_size // patch) ** 2, width))
    x = ops.add(x, ops.positions(table))
    sizes = (heads, width // heads, config.intermediate_size, config.layer_norm_eps)
    for index in range(config.num_hidden_layers):
        x = bert.layer(x, NAMES.under(f"vision.encoder.layers.{index}"), *sizes, activation_named(config.hidden_act))
    return ops.layer_norm(x, "vision.post_layernorm", config.layer_norm_eps)
