"""One layer's KV cache on a PyTorch device."""

from dataclasses import dataclass

import torch
from torch import Tensor

INT8_MAX = 127
MIN_SCALE = 1e-30  # so that a head of zeros is not divided by zero


@dataclass(frozen=True)
class Cache:
    """Keys and values are [slots, kv_heads, dim]. If they are int8, each has float32 scales [slots, kv_heads]."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None

    @classmethod
    def empty(
        cls, slots: int, kv_heads: int, key_dim: int, value_dim: int, dtype: torch.dtype, device: torch.device
    ) -> "Cache":
        keys = torch.empty(slots, kv_heads, key_dim, dtype=dtype, device=device)
        values = torch.empty(slots, kv_heads, value_dim, dtype=dtype, device=device)
        if dtype != torch.int8:
            return cls(keys, values)
        key_scales = torch.empty(slots, kv_heads, dtype=torch.float32, device=device)
        return cls(keys, values, key_scales, torch.empty_like(key_scales))

    @property
    def token_bytes(self) -> int:
        tensors = (self.keys, self.values, self.key_scales, self.value_scales)
        return sum(tensor[0].nbytes for tensor in tensors if tensor is not None)

    @torch.inference_mode()
    def resize(self, slots: int) -> None:
        """What it held is lost. Its memory is given up before any more is taken."""
        for tensor in (self.keys, self.values, self.key_scales, self.value_scales):
            if tensor is not None:
                shape = (slots, *tensor.shape[1:])
                tensor.set_(tensor.new_empty(0).untyped_storage())
                tensor.resize_(shape)

    def write(self, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        _write(self.keys, self.key_scales, slots, keys)
        _write(self.values, self.value_scales, slots, values)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, in float32."""
        return _read(self.keys, self.key_scales, slots), _read(self.values, self.value_scales, slots)


def _write(kept: Tensor, scales: Tensor | None, slots: Tensor, heads: Tensor) -> None:
    if scales is not None:
        heads = heads.float()
        scale = (heads.abs().amax(-1) / INT8_MAX).clamp(min=MIN_SCALE)
        scales[slots] = scale
        heads = (heads / scale[..., None]).round()
    kept[slots] = heads.to(kept.dtype)


def _read(kept: Tensor, scales: Tensor | None, slots: Tensor) -> Tensor:
    heads = kept.index_select(0, slots).float()
    return heads if scales is None else heads * scales.index_select(0, slots)[..., None]
