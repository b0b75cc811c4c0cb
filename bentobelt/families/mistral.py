"""Mistral: Llama, where every layer has the config's sliding window, if there is one."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, rotary_of
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    return blocks.attention(config, queries, keys, values, name, rotary_of(config, index), config.sliding_window)


def model(config: Config) -> Value:
    return llama.model(config, attention)
