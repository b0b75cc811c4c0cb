"""Ministral 3 and Devstral Small 2: Mistral, with queries that grow with their position."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, head_dim, rotary_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    rope = config.rope_parameters
    rotary = rotary_of(config, index)
    growing = rotary._replace(growth=rope["llama_4_scaling_beta"], period=rope["original_max_position_embeddings"])
    queries = ops.rope(queries, head_dim(config), growing)
    keys = ops.rope(keys, head_dim(config), rotary)
    return blocks.attention(config, queries, keys, values, name, rotary=None, window=config.sliding_window)


def model(config: Config) -> Value:
    return llama.model(config, attention)
