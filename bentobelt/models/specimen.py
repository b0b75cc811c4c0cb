"""A small random model with a real one's heads and features, on which a device's kernels can be checked."""

from dataclasses import replace

import torch

from bentobelt.models import tuned
from bentobelt.models.description import Description, LayerDescription

WIDTH = 96
WINDOW = 7  # shorter than the probe's prompts
SOFTCAP = 2.0  # low enough to take effect


def describe(real: Description) -> Description:
    """Two layers, of which one has a window. The attention kernels are compiled for its heads."""
    layers = (LayerDescription(WINDOW, real.layers[0].rotary), LayerDescription(0, real.layers[-1].rotary))
    sizes = replace(real.sizes, hidden=WIDTH, intermediate=WIDTH, vocabulary=WIDTH, layers=len(layers), tied_head=True)
    return replace(
        real,
        sizes=sizes,
        layers=layers,
        embedding_scale=min(real.embedding_scale, WIDTH**0.5),  # more would drown out the layers
        attention_softcap=min(real.attention_softcap, SOFTCAP),
        logit_softcap=min(real.logit_softcap, SOFTCAP),
    )


def weights(description: Description) -> dict[str, torch.Tensor]:
    chance = torch.Generator().manual_seed(0)
    drawn = {}
    for module, shape in tuned.weight_shapes(description).items():
        weight = torch.randn(shape, generator=chance) * shape[-1] ** -0.5
        if len(shape) == 1:  # a norm's
            weight += 1 - description.norm_offset
        drawn[f"{module}.weight"] = weight
    del drawn[f"{tuned.HEAD}.weight"]  # it is tied
    return drawn
