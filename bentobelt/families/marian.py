"""Marian: BART, with sinusoidal positions and no norm on its embeddings."""

import torch

from bentobelt.families import bart
from bentobelt.families.config import Config
from bentobelt.graph import ops
from bentobelt.graph.nodes import Parameter, Value


def sinusoids(shape: tuple[int, ...]) -> torch.Tensor:
    """All the sines, and then all the cosines."""
    count, width = shape
    angles = torch.arange(count)[:, None] / 10_000 ** (torch.arange(0, width, 2, dtype=torch.float64) / width)
    return torch.cat([angles.sin(), angles.cos()[:, : width // 2]], 1)


def embed(config: Config, stack: str) -> Value:
    shape = (config.max_position_embeddings, config.d_model)
    return ops.add(bart.tokens(config), ops.positions(Parameter(f"{stack}.embed_positions.weight", shape, sinusoids)))


def model(config: Config) -> Value:
    source = bart.layers(config, embed(config, "encoder"), None)
    return bart.head(config, bart.layers(config, embed(config, "decoder"), source))
