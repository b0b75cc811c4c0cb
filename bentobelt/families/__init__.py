"""The model families of the tuned path. Each is a file whose `model(config)` writes its forward pass in `graph.ops`."""

from importlib import import_module
from typing import Any

from bentobelt.errors import Unsupported
from bentobelt.graph.program import Program

FAMILIES = {  # from a config's `model_type` to its file
    "gemma": "gemma",
    "gemma2": "gemma2",
    "gemma3_text": "gemma3",
    "granite": "granite",
    "llama": "llama",
    "mistral": "mistral",
    "olmo3": "olmo3",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "smollm3": "smollm3",
}


def record(config: Any) -> Program:
    """From the config of a text model, as transformers has read it. Raises Unsupported if no family can run it."""
    if config.model_type not in FAMILIES:
        raise Unsupported("it is of no family that the tuned path knows")
    if getattr(config, "use_bidirectional_attention", False):
        raise Unsupported("its attention is not causal")
    return Program.of_decoder(import_module(f"{__name__}.{FAMILIES[config.model_type]}").model(config))
