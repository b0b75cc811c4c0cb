"""Gemma 4: an image keeps its shape, and goes through layers like its text model's, with RoPE in two dimensions."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bentobelt.families.config import Config, activation_named
from bentobelt.families.vision.tower import ONLY_RESIZING, Floats, Layout, Pixels, Tower
from bentobelt.graph import nodes, ops
from bentobelt.graph.nodes import Parameter, Value

BUDGETS = (70, 140, 280, 560, 1120)  # of tokens: those that it was trained with


class Gemma4(Tower):
    PROCESSOR = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    PLACEHOLDER = "<|image|>"
    LOW_DETAIL_TOKENS = BUDGETS[0]

    def __init__(self, config: Config, preprocessing: Mapping[str, Any]) -> None:
        super().__init__(config, preprocessing)
        self.merge = self.vision.pooling_kernel_size

    def layout(self, image: Any, max_tokens: int) -> Layout:
        most = min(max_tokens, self.processor.max_soft_tokens)
        budget = max((each for each in BUDGETS if each <= most), default=BUDGETS[0])
        sizes = {"max_soft_tokens": budget, "patch_size": self.patch, "pooling_kernel_size": self.merge}
        found = self.processor([image], **sizes, **ONLY_RESIZING)
        width, height = found["image_position_ids"][0].max(0) + 1
        patches = found["pixel_values"][0][: height * width].reshape(height, width, self.patch, self.patch, 3)
        crop = patches.transpose(4, 0, 2, 1, 3).reshape(3, height * self.patch, -1).astype(np.uint8)
        return Layout([crop], ["<|image>", self.tokens(crop), "<image|>"])

    @property
    def table(self) -> Parameter:
        shape = (2, self.vision.position_embedding_size, self.width)
        return Parameter("vision.patch_embedder.position_embedding_table", shape)

    def rows(self, pixels: Pixels, table: Floats | None) -> Floats:
        assert table is not None
        height, width = self.grid(pixels)
        patches = self.patches(pixels).reshape(height * width, 3, -1).transpose(0, 2, 1).reshape(height * width, -1)
        places = (table[0, None, :width] + table[1, :height, None]).reshape(height * width, -1)
        frequencies = self.frequencies(self.vision.head_dim // 2)
        of_lines, of_columns = self.turns(pixels, frequencies, frequencies)
        turns = [function(angles) for angles in (of_columns, of_lines) for function in (np.cos, np.sin)]
        return np.concatenate([2 * patches - 1, places, *turns], 1)

    def encoder(self) -> Value:
        widths = [3 * self.patch**2, self.width, self.vision.head_dim]
        patches, places, turns = ops.split(nodes.Input((), sum(widths)), widths)
        x = ops.add(ops.linear(patches, "vision.patch_embedder.input_proj", self.width, exact=True), places)
        for index in range(self.vision.num_hidden_layers):
            name = f"vision.encoder.layers.{index}"
            attended = self._attention(self._norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", turns)
            x = ops.add(x, self._norm(attended, f"{name}.post_attention_layernorm"))
            fed = self._mlp(self._norm(x, f"{name}.pre_feedforward_layernorm"), f"{name}.mlp")
            x = ops.add(x, self._norm(fed, f"{name}.post_feedforward_layernorm"))
        return x

    def merged(self, squares: Tensor) -> Tensor:
        return squares.float().mean(1) * math.sqrt(self.width)

    def projector(self) -> Value:
        x: Value = nodes.Input((), self.width)
        if self.vision.standardize:
            x = ops.shift(x, Parameter("vision.std_bias", (self.width,), prepare=torch.neg))
            x = ops.scale(x, "vision.std_scale", self.width)
        return ops.linear(self._norm(x, None), "projector.embedding_projection", self.text.hidden_size)

    @property
    def stand_in(self) -> int:
        """Its embeddings for each layer are those of this token."""
        return int(self.text.pad_token_id or 0)

    def sees_whole_images(self, window: int) -> bool:
        return bool(window) and self.text.use_bidirectional_attention == "vision"

    def _attention(self, x: Value, name: str, turns: Value) -> Value:
        dim = self.vision.head_dim
        queries = self._linear(x, f"{name}.q_proj", self.vision.num_attention_heads * dim)
        keys, values = (self._linear(x, f"{name}.{p}_proj", self.vision.num_key_value_heads * dim) for p in "kv")
        queries = ops.rope_by(self._norm(queries, f"{name}.q_norm", dim), dim // 2, turns)
        keys = ops.rope_by(self._norm(keys, f"{name}.k_norm", dim), dim // 2, turns)
        attended = ops.attend_within(queries, keys, self._norm(values, None, dim), dim, scale=1.0)
        return self._linear(attended, f"{name}.o_proj", self.width)

    def _mlp(self, x: Value, name: str) -> Value:
        gate, up = (self._linear(x, f"{name}.{part}_proj", self.vision.intermediate_size) for part in ("gate", "up"))
        gated = ops.mul(ops.activation(gate, activation_named(self.vision.hidden_activation)), up)
        return self._linear(gated, f"{name}.down_proj", self.width)

    def _linear(self, x: Value, name: str, outputs: int) -> Value:
        if not self.vision.use_clipped_linears:
            return ops.linear(x, f"{name}.linear", outputs)
        product = ops.linear(ops.clamp_by(x, f"{name}.input_min", f"{name}.input_max"), f"{name}.linear", outputs)
        return ops.clamp_by(product, f"{name}.output_min", f"{name}.output_max")

    def _norm(self, x: Value, name: str | None, size: int = 0) -> Value:
        return ops.rms_norm(x, name, self.vision.rms_norm_eps, size)
