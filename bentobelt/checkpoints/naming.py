"""The one name by which a family knows each weight, where checkpoints have several."""

import re
from functools import partial

from bentobelt.checkpoints.multimodal import text_name
from bentobelt.checkpoints.weights import LazyWeights, Weights

RENAMINGS = {  # in this order
    r"^model\.(encoder|decoder|shared)\.": r"\1.",
    r"^(encoder|decoder)\.embed_tokens\.": "shared.",
    r"^backbone\.": "model.",
    r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model|visual)\.": "vision.",
    r"^(model\.)?(multi_modal_projector|connector|embed_vision)\.": "projector.",
    r"_projection_weight$": "_projection.weight",
    r"\.block_sparse_moe\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
    r"\.block_sparse_moe\.output_linear\.weight$": ".mlp.experts.down_proj",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.router\.layer\b": ".router",
    r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
    r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
    r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
}


class FamilyWeights(LazyWeights):
    def __init__(self, weights: Weights) -> None:
        names = weights.keys()
        super().__init__({family_name(name): partial(weights.get, name) for name in names})


def family_name(name: str) -> str:
    """Of a weight, or of a module."""
    name = text_name(name)
    for pattern, replacement in RENAMINGS.items():
        name = re.sub(pattern, replacement, name)
    return name
