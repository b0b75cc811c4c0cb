"""Gemma 3: Gemma 2, where norms on each head of the queries and keys take the place of the cap on scores."""

from bentobelt.families import blocks, gemma2
from bentobelt.families.config import Config, head_dim, rotary_of, window_of
from bentobelt.families.gemma import norm
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    queries = norm(config, queries, f"{name}.q_norm", head_dim(config))
    keys = norm(config, keys, f"{name}.k_norm", head_dim(config))
    rotary = rotary_of(config, index)
    window = window_of(config, index)
    scale = config.query_pre_attn_scalar**-0.5
    return blocks.attention(config, queries, keys, values, name, rotary, window, scale)


def model(config: Config) -> Value:
    return gemma2.model(config, attention)
