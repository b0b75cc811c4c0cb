"""The paged path: transformers' modules on packed tokens, with our attention and our cache."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from bentobelt.kernels.batch import Span
from bentobelt.kernels.reference import AttentionOptions, Cache, TorchKernels
from bentobelt.models.interface import Unsupported

NAME = "bentobelt"

_running: ContextVar["PagedDecoder"] = ContextVar("paged_decoder")  # not every model passes its kwargs down


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask. Some models tell of their windows in no other way."""

    window: int = 0
    chunk: int = 0


def _mask(local_size: int | None = None, config: Any = None, **_: Any) -> _Mask:
    chunked = local_size == getattr(config, "attention_chunk_size", None)
    return _Mask(chunk=local_size or 0) if chunked else _Mask(window=local_size or 0)


def _attention(
    _: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, _Mask):
        raise Unsupported("it makes its own attention mask")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = AttentionOptions(
        scale, attention_mask.window, attention_mask.chunk, options.get("softcap") or 0, options.get("s_aux")
    )
    queries, keys, values = (each[0].transpose(0, 1) for each in (query, key, value))
    return _running.get().attend(queries, keys, values, scoring)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


class PagedDecoder:
    shares_blocks = True

    def __init__(self, model: Any, kernels: TorchKernels) -> None:
        model.set_attn_implementation(NAME)
        self.block_size = kernels.block_size
        self._model, self._kernels = model, kernels
        self._caches: list[Cache] = []  # one for each call of attention in a pass, in order
        self._calls = 0

    @property
    def token_bytes(self) -> int:
        """Known after the first pass."""
        return sum(cache.keys[0].nbytes + cache.values[0].nbytes for cache in self._caches)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        self._kernels.begin(spans)
        indices, self._calls = self._kernels.indices, 0
        inputs = {"input_ids": indices.tokens[None], "position_ids": indices.positions[None], "use_cache": False}
        token = _running.set(self)
        try:
            logits: torch.Tensor = self._model(**inputs, logits_to_keep=indices.wanted).logits[0]
        finally:
            _running.reset(token)
        return (logits if len(logits) == len(indices.wanted) else logits[indices.wanted]).float()

    def forget(self, sequence: int) -> None:
        """All state is in the blocks."""

    def attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: AttentionOptions
    ) -> torch.Tensor:
        if self._calls == len(self._caches):
            self._caches.append(self._kernels.cache(keys.shape[1], keys.shape[2], values.shape[2]))
        cache, self._calls = self._caches[self._calls], self._calls + 1
        self._kernels.store(keys, values, cache)
        return self._kernels.paged_attention(queries, cache, scoring)
