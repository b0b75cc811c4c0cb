"""Qwen3: Qwen2, where each head of the queries and keys is normed before it is rotated."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, head_dim, rotary_of, window_of
from bentobelt.graph import ops
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    queries = ops.rms_norm(queries, f"{name}.q_norm", config.rms_norm_eps, head_dim(config))
    keys = ops.rms_norm(keys, f"{name}.k_norm", config.rms_norm_eps, head_dim(config))
    return blocks.attention(config, queries, keys, values, name, rotary_of(config, index), window_of(config, index))


def model(config: Config) -> Value:
    return llama.model(config, attention)
