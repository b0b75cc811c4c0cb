"""Mistral 3, with Pixtral's encoder: an image keeps its size, and a token ends each line of it."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from bentobelt.errors import Unsupported
from bentobelt.families import blocks
from bentobelt.families.config import Config, activation_named
from bentobelt.families.vision.tower import ONLY_RESIZING, Floats, Layout, Pixels, Tower
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Value

EPS = 1e-5


class Mistral3(Tower):
    PROCESSOR = "pixtral.image_processing_pil_pixtral.PixtralImageProcessorPil"
    PLACEHOLDER = "[IMG]"

    def __init__(self, config: Config, preprocessing: Mapping[str, Any]) -> None:
        super().__init__(config, preprocessing)
        if config.vision_feature_layer != -1:
            raise Unsupported("it takes an image's features from another layer than the last")
        self.merge = config.spatial_merge_size

    def layout(self, image: Any, max_tokens: int) -> Layout:
        side = self.patch * self.merge  # of a token, in pixels
        aspect = min(image.size) / max(image.size)
        across = max(1, int(math.sqrt(max_tokens / aspect)))
        while across > 1 and across * math.ceil(across * aspect) > max_tokens:
            across -= 1
        size = {"longest_edge": min(self.processor.size["longest_edge"], across * side)}
        found = self.processor([image], size=size, patch_size=side, do_resize=True, do_pad=False, **ONLY_RESIZING)
        crop = np.ascontiguousarray(found["pixel_values"][0], np.uint8)
        pieces: list[str | int] = [crop.shape[2] // side, "[IMG_BREAK]"] * (crop.shape[1] // side)
        return Layout([crop], [*pieces[:-1], "[IMG_END]"])

    def rows(self, pixels: Pixels, table: Floats | None) -> Floats:
        frequencies = self.frequencies(self.vision.head_dim)
        angles = np.concatenate(self.turns(pixels, frequencies[::2], frequencies[1::2]), 1)
        return np.concatenate([self.patches(pixels), np.cos(angles), np.sin(angles)], 1)

    def encoder(self) -> Value:
        widths = [3 * self.patch**2, self.vision.head_dim]
        patches, turns = ops.split(nodes.Input((), sum(widths)), widths)
        x = ops.patch_conv(patches, "vision.patch_conv", self.width, (3, self.patch, self.patch))
        x = ops.rms_norm(x, "vision.ln_pre", EPS)
        for index in range(self.vision.num_hidden_layers):
            name = f"vision.transformer.layers.{index}"
            x = ops.add(x, _attention(ops.rms_norm(x, f"{name}.attention_norm", EPS), f"{name}.attention", turns))
            normed = ops.rms_norm(x, f"{name}.ffn_norm", EPS)
            x = ops.add(x, blocks.gated_mlp(self.vision, normed, f"{name}.feed_forward"))
        return ops.rms_norm(x, "projector.norm", self.text.rms_norm_eps)

    def merged(self, squares: Tensor) -> Tensor:
        return squares.transpose(1, 2).flatten(1)

    def projector(self) -> Value:
        squares = nodes.Input((), self.width * self.merge**2)
        x = ops.linear(squares, "projector.patch_merger.merging_layer", self.width)
        x = ops.linear(x, "projector.linear_1", self.text.hidden_size)
        x = ops.activation(x, activation_named(self.config.projector_hidden_act))
        return ops.linear(x, "projector.linear_2", self.text.hidden_size)


def _attention(x: Value, name: str, turns: Value) -> Value:
    queries, keys, values = (ops.linear(x, f"{name}.{part}_proj", x.width) for part in "qkv")
    queries, keys = (ops.rope_by(each, turns.width, turns) for each in (queries, keys))
    return ops.linear(ops.attend_within(queries, keys, values, turns.width), f"{name}.o_proj", x.width)
