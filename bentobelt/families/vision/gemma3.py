"""Gemma 3: every image is squeezed into one square, and its tokens see each other both ways."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from bentobelt.families.config import Config
from bentobelt.families.vision import siglip
from bentobelt.families.vision.tower import ONLY_RESIZING, Layout, Tower
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Value


class Gemma3(Tower):
    PROCESSOR = "gemma3.image_processing_pil_gemma3.Gemma3ImageProcessorPil"
    PLACEHOLDER = "<start_of_image>"

    def __init__(self, config: Config, preprocessing: Mapping[str, Any]) -> None:
        super().__init__(config, preprocessing)
        self.merge = self.vision.image_size // self.patch // math.isqrt(config.mm_tokens_per_image)

    def layout(self, image: Any, max_tokens: int) -> Layout:
        size = dict.fromkeys(("height", "width"), self.vision.image_size)
        found = self.processor([image], size=size, do_resize=True, do_pan_and_scan=False, **ONLY_RESIZING)
        crop = np.ascontiguousarray(found["pixel_values"][0], np.uint8)
        return Layout([crop], [f"\n\n{self.PLACEHOLDER}", self.tokens(crop), "<end_of_image>\n\n"])

    def encoder(self) -> Value:
        return siglip.encoder(self.vision)

    def merged(self, squares: Tensor) -> Tensor:
        return squares.float().mean(1)

    def projector(self) -> Value:
        x = nodes.Input((), self.width)
        normed = ops.rms_norm(x, "projector.mm_soft_emb_norm", self.vision.layer_norm_eps, offset=1.0)
        return ops.transposed_linear(normed, "projector.mm_input_projection", self.text.hidden_size)

    def sees_whole_images(self, window: int) -> bool:
        return True
