"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and sliding windows in some layers."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, rotary_of, window_of
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    return blocks.attention(config, queries, keys, values, name, rotary_of(config, index), window_of(config, index))


def model(config: Config) -> Value:
    return llama.model(config, attention)
