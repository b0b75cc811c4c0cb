"""One layer's KV cache on a PyTorch device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from bentobelt.graph.nodes import KVCache
from bentobelt.kernels.cache_layout import LayerPlace
from bentobelt.quantized import MAX_ROTATION, rotate

SCALE_BYTES = 4
INT8_MAX = 127
MIN_SCALE = 1e-30  # so that a head of zeros is not divided by zero


def token_bytes(cache: KVCache, dtype: torch.dtype, int8: bool) -> int:
    return cache.kv_heads * sum(dim + SCALE_BYTES if int8 else dim * dtype.itemsize for dim in _kept_dims(cache))


def _kept_dims(cache: KVCache) -> list[int]:
    return [cache.key_dim] if cache.is_latent else [cache.key_dim, cache.value_dim]


class LayerCache(NamedTuple):
    """Keys and values are [pages, block size, kv_heads, dim]. If they are int8, each head has a float32 scale.

    A key has a few dims far larger than the rest, which would set that scale. So it is first turned by a Hadamard
    transform, in blocks of `rotation`. Queries turn alike, so scores stay.
    """

    table: int
    window: int
    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    rotation: int = 1

    @classmethod
    def within(cls, pages: Tensor, place: LayerPlace, block_size: int, dtype: torch.dtype, int8: bool) -> "LayerCache":
        """`pages` are [pages, bytes]."""
        kv_heads, _, value_dim, window, is_latent, _ = place.cache
        dims = _kept_dims(place.cache)
        parts = [(torch.int8 if int8 else dtype, dim) for dim in dims] + [(torch.float32, 1)] * len(dims) * int8
        views = []
        start = place.offset * block_size
        for own_dtype, dim in parts:
            end = start + block_size * kv_heads * dim * own_dtype.itemsize
            views.append(pages[:, start:end].view(own_dtype).unflatten(1, (block_size, kv_heads, dim)))
            start = end
        if is_latent:
            views = [views[0], views[0][..., :value_dim], *views[1:] * 2]
        rotation = math.gcd(dims[0], MAX_ROTATION) if int8 and not is_latent else 1
        return cls(place.table, window, *views)._replace(rotation=rotation)

    def turned(self, heads: Tensor) -> Tensor:
        return rotate(heads, self.rotation)

    def write(self, slots: Tensor, *new: Tensor) -> None:
        """Keys, and then any values."""
        places = (slots // self.keys.shape[1], slots % self.keys.shape[1])
        new = (self.turned(new[0].float()), *new[1:]) if new and self.rotation > 1 else new
        for kept, scales, heads in zip(
            (self.keys, self.values), (self.key_scales, self.value_scales), new, strict=False
        ):
            if scales is not None:
                scale = (heads.float().abs().amax(-1, keepdim=True) / INT8_MAX).clamp(min=MIN_SCALE)
                scales[places] = scale
                heads = (heads / scale).round()
            kept[places] = heads.to(kept.dtype)

    def read(self, blocks: Tensor, offsets: Tensor) -> list[Tensor]:
        """Keys and values, in float32."""
        return [
            kept[blocks, offsets].float() if scales is None else kept[blocks, offsets] * scales[blocks, offsets]
            for kept, scales in ((self.keys, self.key_scales), (self.values, self.value_scales))
        ]
