"""What the families that see images have in common."""

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bentobelt.errors import Unsupported
from bentobelt.families.blocks import EMBEDDING
from bentobelt.families.config import Config
from bentobelt.graph import nodes
from bentobelt.graph.nodes import Parameter, Rotary, Value
from bentobelt.graph.program import Program

Pixels = NDArray[np.uint8]  # [3, height, width]
Floats = NDArray[np.float32]
ONLY_RESIZING = {"do_rescale": False, "do_normalize": False}  # so that a waiting image takes a byte for each value


class Layout(NamedTuple):
    """An image as the tower takes it, and as the prompt has it."""

    crops: list[Pixels]  # each is encoded alone
    pieces: list[str | int]  # texts, and the lengths of runs of tokens, which take the crops' features in order


class Tower(ABC):
    """An image's patches go through the `encoder` in rows. Each square of `merge` by `merge` of its results is
    `merged` to one row, and the `projector` makes that a token's features.

    `config` is the whole model's, and `preprocessing` is what its files say of its image processor.
    """

    PROCESSOR: ClassVar[str]  # transformers' module and class, which need no torchvision
    PLACEHOLDER: ClassVar[str]  # that the chat template writes for an image
    FRAME: ClassVar[tuple[str, str]] = ("", "")  # that it writes around that
    LOW_DETAIL_TOKENS: ClassVar[int] = 256
    merge: int

    def __init__(self, config: Config, preprocessing: Mapping[str, Any]) -> None:
        self.config = config
        self.vision = config.vision_config
        self.text = config.text_config
        self.patch: int = self.vision.patch_size
        self.width: int = self.vision.hidden_size
        module, _, name = self.PROCESSOR.rpartition(".")
        kind = getattr(import_module(f"transformers.models.{module}"), name)
        self.processor = kind.from_dict(dict(preprocessing))

    @abstractmethod
    def layout(self, image: Any, max_tokens: int) -> Layout:
        """Of a PIL image, which is scaled down to `max_tokens` as far as the family can."""

    @abstractmethod
    def encoder(self) -> Value:
        """From what `rows` gives."""

    @abstractmethod
    def projector(self) -> Value:
        """A token's embedding, and then what is added after each of the first layers, if the family has that."""

    @property
    def table(self) -> Parameter | None:
        """Of positions, if `rows` needs one."""
        return None

    def rows(self, pixels: Pixels, table: Floats | None) -> Floats:
        """A row for each patch, line by line."""
        return self.patches(pixels)

    def merged(self, squares: Tensor) -> Tensor:
        """From [tokens, merge * merge, width]."""
        return squares.flatten(1)

    @property
    def stand_in(self) -> int:
        """The token that a prompt has where an image's features go."""
        token: int = self.config.image_token_id
        return token if token < self.text.vocab_size else 0

    @property
    def has_mrope(self) -> bool:
        return False

    def mrope_axes(self, rotary: Rotary) -> tuple[int, ...]:
        return ()

    def sees_whole_images(self, window: int) -> bool:
        """Whether, in a layer of the text model with this window, an image's tokens see each other both ways."""
        return False

    def grid(self, pixels: Pixels) -> tuple[int, int]:
        """Of its patches."""
        return pixels.shape[1] // self.patch, pixels.shape[2] // self.patch

    def tokens(self, pixels: Pixels) -> int:
        height, width = self.grid(pixels)
        return height * width // self.merge**2

    def patches(self, pixels: Pixels) -> Floats:
        """Normalized, each as [3, patch, patch] in a row."""
        height, width = self.grid(pixels)
        cut = pixels[:, : height * self.patch, : width * self.patch].reshape(3, height, self.patch, width, self.patch)
        rows = cut.transpose(1, 3, 0, 2, 4).reshape(height * width, -1).astype(np.float32)
        scale, shift = self._normalization
        rows *= scale
        rows += shift
        return rows

    def turns(self, pixels: Pixels, of_lines: Floats, of_columns: Floats) -> list[Floats]:
        """For RoPE in two dimensions, by these frequencies: each patch's angles for its line, and for its column."""
        lines, columns = np.indices(self.grid(pixels), np.float32).reshape(2, -1, 1)
        return [lines * of_lines, columns * of_columns]

    def frequencies(self, dim: int) -> Floats:
        exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
        return (1 / np.float32(self.vision.rope_parameters["rope_theta"]) ** exponents).astype(np.float32)

    def with_images(self, program: Program) -> Program:
        """The text model's program, so that it takes images' features. With none, it computes what it did."""
        width = self.text.hidden_size
        columns: dict[Value, int] = {}  # of the features, by the values that take them
        for value in program.values:
            if isinstance(value, nodes.Embed) and value.table.name == EMBEDDING:
                columns[value] = 0
        for layer in range(1, self.projector().width // width):
            name = f"model.layers.{layer}.input_layernorm"
            norms = [each for each in program.values if isinstance(each, nodes.RmsNorm) and each.norm.name == name]
            if not norms:
                raise Unsupported("its tower has features for more layers than its text model has")
            columns[norms[0].inputs[0]] = layer * width
        originals = iter(program.values)

        def rule(value: Value, _: Counter[Value]) -> Value:
            column = columns.get(next(originals))
            if column is not None:
                return nodes.InsertImages((value,), width, column, adds=column > 0)
            if isinstance(value, nodes.Rope):
                return replace(value, rotary=value.rotary._replace(axes=self.mrope_axes(value.rotary)))
            if isinstance(value, nodes.Attend):
                return replace(value, sees_whole_images=self.sees_whole_images(value.cache.window))
            return value

        return program.rewritten(rule)

    @functools.cached_property
    def _normalization(self) -> tuple[Floats, Floats]:
        """A factor and an offset for each value of a patch."""
        processor = self.processor
        mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
        scale = np.ones(3) * (processor.rescale_factor if processor.do_rescale else 1) / deviation
        shift = -np.ones(3) * mean / deviation
        return np.repeat(scale, self.patch**2).astype(np.float32), np.repeat(shift, self.patch**2).astype(np.float32)
