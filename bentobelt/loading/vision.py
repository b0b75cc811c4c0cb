"""A model's vision tower: whether it can be used, loading it, and running it."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.naming import FamilyWeights
from bentobelt.checkpoints.source import Source
from bentobelt.checkpoints.vision import VisionFiles
from bentobelt.errors import Unsupported, brief
from bentobelt.families.vision import TOWERS
from bentobelt.families.vision.tower import Floats, Pixels, Tower
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Texts
from bentobelt.kernels.interface import Backend, EncoderPass, LoadedProgram
from bentobelt.kernels.stored import MakeMatrix
from bentobelt.loading.precision import Precision
from bentobelt.loading.tuned import load_program

KEPT_BYTES = 2**28  # of the features of images that no running request needs
WORKING_ROWS = 12  # as wide as the tower, that a pass over a patch holds at once
PAIRS_FOR_A_PATCH = 2  # times the tower's width: so many pairs in attention take as long as all else of one patch


@dataclass(frozen=True)
class Vision:
    """A tower whose weights are yet to be read."""

    tower: Tower
    files: VisionFiles

    @classmethod
    def of(cls, checkpoint: Checkpoint, program: Program | None) -> "Vision | None":
        """None if the model has no tower. Raises Unsupported if it has one that cannot be used."""
        files = checkpoint.vision()
        if files is None:
            return None
        if files.config["model_type"] not in TOWERS:
            raise Unsupported(f"the vision tower of {files.config['model_type']} is not supported")
        if program is None:
            raise Unsupported("its text model does not take the tuned path")
        if not files.preprocessing:
            raise Unsupported("it has no preprocessor_config.json")
        from transformers import CONFIG_MAPPING

        try:
            config = CONFIG_MAPPING[files.config["model_type"]].from_dict(files.config)
            found = cls(TOWERS[config.model_type](config, files.preprocessing), files)
            found.tower.with_images(program)
            _ = found.programs
        except ImportError as error:
            raise Unsupported(f"images need the extra `images` of bentobelt: {brief(error)}") from None
        except Exception as error:  # transformers raises many kinds for a config, and the text model can do without
            raise Unsupported(f"its vision tower cannot be built: {brief(error)}") from None
        return found

    @cached_property
    def programs(self) -> tuple[Program, Program]:
        return Program.of(self.tower.encoder()), Program.of(self.tower.projector())

    @property
    def _weight_count(self) -> int:
        return sum(program.weight_counts.layers for program in self.programs)

    @property
    def stored_bytes(self) -> int:
        """Where it is in the model's own files, which hold it in 16 bits."""
        return self._weight_count * torch.float16.itemsize

    def held_bytes(self, precision: Precision) -> int:
        """By its weights, and the features that are kept."""
        weights = self._weight_count * (1 if precision.rounding_bits else precision.dtype.itemsize)
        return min(weights, self.files.stored_bytes or weights) + KEPT_BYTES

    def working_bytes(self, max_tokens: int) -> int:
        """While the largest image is being encoded."""
        return max_tokens * self.tower.merge**2 * self.tower.width * WORKING_ROWS * torch.float32.itemsize

    def load(self, backend: Backend, make: MakeMatrix | None = None) -> "ImageEncoder":
        with self.files.open_weights() as weights:
            encoder, projector = (load_program(program, weights, backend, make) for program in self.programs)
            table = None
            if wanted := self.tower.table:
                named = FamilyWeights(weights)
                source = Source(named, {name: name for name in named.keys()})  # noqa: SIM118
                table = source.floats(wanted.name, wanted.shape).to(torch.float32, copy=True).numpy()
        return ImageEncoder(self.tower, backend, encoder, projector, table)


def work_of(tower: Tower, pixels: Pixels) -> int:
    """Of encoding a crop, in patches of a small image."""
    patches = tower.tokens(pixels) * tower.merge**2
    return patches + patches**2 // (PAIRS_FOR_A_PATCH * tower.width)


class ImageEncoder:
    """It holds the features of images, and the passes over those that are unfinished, until it is told to drop them."""

    def __init__(
        self, tower: Tower, backend: Backend, encoder: LoadedProgram, projector: LoadedProgram, table: Floats | None
    ) -> None:
        self.tower = tower
        self.features: dict[Hashable, Tensor] = {}  # each [tokens, width]
        self.kept_tokens = KEPT_BYTES // (projector.program.values[-1].width * torch.float32.itemsize)
        self._encoder = backend.compile_encoder(encoder)
        self._projector = backend.compile_encoder(projector)
        self._table = table
        self._passes: dict[Hashable, EncoderPass] = {}

    @torch.inference_mode()
    def advance(self, key: Hashable, pixels: Pixels, share: float) -> None:
        """Until this share of its work is done. After an error it starts anew."""
        tower = self.tower
        begun = self._passes.pop(key, None) or self._encoder.begin(Texts.of([tower.rows(pixels, self._table)]))
        begun.advance(share)
        if share < 1:
            self._passes[key] = begun
            return
        height, width = (each // tower.merge for each in tower.grid(pixels))
        lines = begun.result.reshape(height, tower.merge, width, tower.merge, -1)
        merged = tower.merged(lines.transpose(1, 2).reshape(height * width, tower.merge**2, -1))
        self.features[key] = self._projector.encode(Texts.of_rows(merged))

    def drop(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            self.features.pop(key, None)
            self._passes.pop(key, None)
