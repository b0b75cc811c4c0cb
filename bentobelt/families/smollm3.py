"""SmolLM3: Llama, where some layers have no positions."""

from bentobelt.families import blocks, llama
from bentobelt.families.config import Config, rotary_of, window_of
from bentobelt.graph.nodes import Value


def attention(config: Config, x: Value, name: str, index: int) -> Value:
    queries, keys, values = blocks.project_qkv(config, x, name)
    rotary = rotary_of(config, index) if config.no_rope_layers[index] else None  # despite its name, 1 is for RoPE
    return blocks.attention(config, queries, keys, values, name, rotary, window_of(config, index))


def model(config: Config) -> Value:
    return llama.model(config, attention)
