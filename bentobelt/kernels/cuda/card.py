"""What the kernels' launches must know of a GPU, and the tiles that fit it."""

from typing import NamedTuple

import torch

MIN_TILE = 16  # `tl.dot` takes nothing smaller
MAX_REGISTERS = 255  # of a thread. Unless it is told so, ptxas may spill to stay under a lower count
FIRST_WITH_TENSOR_CORES = 80  # that Triton uses. A T4 is 75


class ProductTiles(NamedTuple):
    rows: int  # with 1, there is no `tl.dot`
    outputs: int
    inputs: int
    warps: int


class AttentionTiles(NamedTuple):
    queries: int
    positions: int
    key_dims: int
    warps: int
    stages: int


class Card(NamedTuple):
    """Tiles are as large as its shared memory allows, and as leave no register to be spilled."""

    architecture: int  # 86 for sm_86
    processors: int

    @classmethod
    def of(cls, device: torch.device) -> "Card":
        if device.type != "cuda":  # Triton's interpreter
            return cls(FIRST_WITH_TENSOR_CORES, 1)
        found = torch.cuda.get_device_properties(device)
        return cls(10 * found.major + found.minor, found.multi_processor_count)

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """For `tl.dot`. Without them it is a loop of multiply-adds, whose operands all lie in registers."""
        return self.architecture >= FIRST_WITH_TENSOR_CORES and dtype != torch.float32

    def product_tiles(self, rows: int, dtype: torch.dtype) -> ProductTiles:
        """Few rows get narrow tiles, so that every multiprocessor has weights to read."""
        if self.has_tensor_cores(dtype):
            return ProductTiles(MIN_TILE, MIN_TILE, 128, 4) if rows <= MIN_TILE else ProductTiles(64, 64, 64, 8)
        return ProductTiles(1, MIN_TILE, 128, 4) if rows <= MIN_TILE // 2 else ProductTiles(32, 32, 32, 8)

    def expert_tiles(self, rows: int, dtype: torch.dtype) -> ProductTiles:
        """For so many rows of each. Their addresses take registers too."""
        tiles = self.product_tiles(rows, dtype)
        return tiles._replace(outputs=min(tiles.outputs, 32))

    def attention_tiles(self, key_width: int, value_width: int, is_decode: bool, dtype: torch.dtype) -> AttentionTiles:
        if not self.has_tensor_cores(dtype):
            return AttentionTiles(MIN_TILE, MIN_TILE, min(key_width, 32), 8, 1)
        widest = max(key_width, value_width)
        if widest > 256:
            return AttentionTiles(MIN_TILE, MIN_TILE, 64, 8, 1)
        size = 64 if widest <= 128 else 32
        return AttentionTiles(MIN_TILE if is_decode else size, size, key_width, 4 if is_decode else 8, 2)


def width_of(dim: int) -> int:
    """Triton's ranges are powers of two."""
    return max(MIN_TILE, 1 << (dim - 1).bit_length())
