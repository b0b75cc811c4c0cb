"""Qwen3-VL and Qwen3.5: an image keeps its size, and its tokens have positions in two dimensions (M-RoPE).

In Qwen3-VL, some middle layers give features too, which are added after the text model's first layers (DeepStack).
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from bentobelt.families.config import Config, activation_named
from bentobelt.families.vision.tower import ONLY_RESIZING, Floats, Layout, Pixels, Tower
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Activation, Parameter, Rotary, Value

EPS = 1e-6


class Qwen3VL(Tower):
    PROCESSOR = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
    PLACEHOLDER = "<|image_pad|>"
    FRAME = ("<|vision_start|>", "<|vision_end|>")

    def __init__(self, config: Config, preprocessing: Mapping[str, Any]) -> None:
        super().__init__(config, preprocessing)
        self.merge = self.vision.spatial_merge_size
        is_vl = config.model_type.startswith("qwen3_vl")
        self._deep_layers = sorted(self.vision.deepstack_visual_indexes) if is_vl else []
        self._sections = self.text.rope_parameters.get("mrope_section") or ([24, 20, 20] if is_vl else [11, 11, 10])

    def layout(self, image: Any, max_tokens: int) -> Layout:
        patch, merge, usual = self.patch, self.merge, self.processor.size
        most = min(usual["longest_edge"], max_tokens * (patch * merge) ** 2)
        size = {"shortest_edge": min(usual["shortest_edge"], most // 2), "longest_edge": most}  # both in pixels
        sizes = {"patch_size": patch, "merge_size": merge, "temporal_patch_size": 1}
        found = self.processor([image], size=size, **sizes, **ONLY_RESIZING)
        _, height, width = found["image_grid_thw"][0]
        squares = found["pixel_values"].astype(np.uint8).reshape(height // merge, -1, merge, merge, 3, patch, patch)
        crop = squares.transpose(4, 0, 2, 5, 1, 3, 6).reshape(3, height * patch, width * patch)
        return Layout([crop], [self.tokens(crop)])

    @property
    def table(self) -> Parameter:
        return Parameter("vision.pos_embed.weight", (self.vision.num_position_embeddings, self.width))

    def rows(self, pixels: Pixels, table: Floats | None) -> Floats:
        """An image is a video whose frames are all alike."""
        assert table is not None
        height, width = self.grid(pixels)
        frames = np.repeat(self.patches(pixels).reshape(height * width, 3, -1), self.vision.temporal_patch_size, 1)
        square = table.reshape(math.isqrt(len(table)), -1, self.width)
        places = _stretched(_stretched(square.swapaxes(0, 1), width).swapaxes(0, 1), height)
        frequencies = self.frequencies(self.width // self.vision.num_heads // 2)
        angles = np.concatenate(self.turns(pixels, frequencies, frequencies), 1)
        parts = [frames.reshape(len(angles), -1), places.reshape(len(angles), -1), np.cos(angles), np.sin(angles)]
        return np.concatenate(parts, 1)

    def encoder(self) -> Value:
        shape = (3, self.vision.temporal_patch_size, self.patch, self.patch)
        widths = [math.prod(shape), self.width, self.width // self.vision.num_heads]
        patches, places, turns = ops.split(nodes.Input((), sum(widths)), widths)
        x = ops.add(ops.patch_conv(patches, "vision.patch_embed.proj", self.width, shape), places)
        activation = activation_named(self.vision.hidden_act)
        deep = []
        for index in range(self.vision.depth):
            name = f"vision.blocks.{index}"
            x = ops.add(x, _attention(ops.layer_norm(x, f"{name}.norm1", EPS), f"{name}.attn", turns))
            normed = ops.layer_norm(x, f"{name}.norm2", EPS)
            x = ops.add(x, _mlp(normed, f"{name}.mlp", self.vision.intermediate_size, activation, self.width))
            deep += [x] if index in self._deep_layers else []
        return functools.reduce(ops.join, deep, ops.layer_norm(x, "vision.merger.norm", EPS))

    def merged(self, squares: Tensor) -> Tensor:
        return squares.reshape(len(squares), self.merge**2, -1, self.width).transpose(1, 2).flatten(1)

    def projector(self) -> Value:
        widths = [self.width * self.merge**2] * (1 + len(self._deep_layers))
        last, *deep = ops.split(nodes.Input((), sum(widths)), widths)
        features = _mlp(last, "vision.merger", last.width, "gelu", self.text.hidden_size)
        for index, x in enumerate(deep):
            name = f"vision.deepstack_merger_list.{index}"
            more = _mlp(ops.layer_norm(x, f"{name}.norm", EPS), name, x.width, "gelu", self.text.hidden_size)
            features = ops.join(features, more)
        return features

    @property
    def has_mrope(self) -> bool:
        return True

    def mrope_axes(self, rotary: Rotary) -> tuple[int, ...]:
        """Time, line and column take turns, until the line's and the column's sections are used up."""
        return tuple(
            index % 3 if index < 3 * self._sections[index % 3] else 0 for index in range(len(rotary.frequencies))
        )


def _attention(x: Value, name: str, turns: Value) -> Value:
    queries, keys, values = ops.split(ops.linear(x, f"{name}.qkv", 3 * x.width), [x.width] * 3)
    queries, keys = (ops.rope_by(each, turns.width, turns) for each in (queries, keys))
    return ops.linear(ops.attend_within(queries, keys, values, turns.width), f"{name}.proj", x.width)


def _mlp(x: Value, name: str, width: int, activation: Activation, outputs: int) -> Value:
    hidden = ops.activation(ops.linear(x, f"{name}.linear_fc1", width), activation)
    return ops.linear(hidden, f"{name}.linear_fc2", outputs)


def _stretched(table: Floats, count: int) -> Floats:
    """Along its first axis, linearly, with both ends in place."""
    places = np.linspace(0, len(table) - 1, count, dtype=np.float32)
    below = places.astype(int)
    share = (places - np.floor(places))[:, None, None]
    stretched: Floats = table[below] * (1 - share) + table[np.minimum(below + 1, len(table) - 1)] * share
    return stretched
