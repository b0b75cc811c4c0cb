"""SmolVLM and Idefics3: an image is cut into tiles, which are followed by a small copy of the whole."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bentobelt.families.config import Config
from bentobelt.families.vision import siglip
from bentobelt.families.vision.tower import ONLY_RESIZING, Layout, Tower
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Value

EDGE = "<fake_token_around_image>"


class SmolVLM(Tower):
    PROCESSOR = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"
    PLACEHOLDER = "<image>"
    LOW_DETAIL_TOKENS = 1

    def __init__(self, config: Config, preprocessing: Mapping[str, Any]) -> None:
        super().__init__(config, preprocessing)
        self.merge = config.scale_factor

    def layout(self, image: Any, max_tokens: int) -> Layout:
        side = self.vision.image_size
        tokens = (side // self.patch // self.merge) ** 2
        tiles_across = math.isqrt(max(0, max_tokens // tokens - 1))
        options = {"max_image_size": {"longest_edge": side}, "do_pad": False, "return_row_col_info": True}
        if tiles_across < 2:
            options["do_image_splitting"] = False
        elif tiles_across * side < self.processor.size["longest_edge"]:
            options["size"] = {"longest_edge": tiles_across * side}
        found = self.processor([[image]], **options, **ONLY_RESIZING)
        pieces: list[str | int] = []
        for line in range(1, found["rows"][0][0] + 1):
            for column in range(1, found["cols"][0][0] + 1):
                pieces += [f"{EDGE}<row_{line}_col_{column}>", tokens]
            pieces.append("\n")
        pieces += ["\n" if pieces else "", f"{EDGE}<global-img>", tokens, EDGE]
        return Layout([np.ascontiguousarray(crop, np.uint8) for crop in found["pixel_values"][0]], pieces)

    def encoder(self) -> Value:
        return siglip.encoder(self.vision)

    def projector(self) -> Value:
        squares = nodes.Input((), self.width * self.merge**2)
        return ops.linear(squares, "projector.modality_projection.proj", self.text.hidden_size)
