"""The paged path: transformers' modules on packed tokens, with our attention and our cache."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from bentobelt.errors import Unsupported
from bentobelt.graph.nodes import KVCache
from bentobelt.hf.adapter_hooks import Hooks
from bentobelt.kernels.adapters import Segments
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter, AttentionOptions, Backend, Capacity
from bentobelt.lowrank import Update

NAME = "bentobelt"

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int, AttentionOptions], torch.Tensor]  # with a window
_attend: ContextVar[Attend] = ContextVar("attend")  # not every model passes its kwargs down


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask. Some models tell of their windows in no other way."""

    window: int = 0
    chunk_size: int = 0


def _mask(local_size: int | None = None, config: Any = None, **_: Any) -> _Mask:
    if not local_size:
        return _Mask()
    if local_size == getattr(config, "attention_chunk_size", None):
        return _Mask(chunk_size=local_size)
    return _Mask(window=local_size)


def _attention(
    _: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **given: Any
) -> tuple[torch.Tensor, None]:
    """As transformers calls it: [1, heads, rows, dim] in, and out [1, rows, heads, dim] and no attention weights."""
    if not isinstance(attention_mask, _Mask):
        raise Unsupported("it makes its own attention mask")
    options = AttentionOptions(
        scale=given.get("scaling") or query.shape[-1] ** -0.5,
        chunk_size=attention_mask.chunk_size,
        softcap=given.get("softcap") or 0,
        sinks=given.get("s_aux"),
    )
    out = _attend.get()(_by_row(query), _by_row(key), _by_row(value), attention_mask.window, options)
    return out[None], None


def _by_row(heads: torch.Tensor) -> torch.Tensor:
    return heads[0].transpose(0, 1)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


def declared_caches(model: Any, tokens: torch.Tensor | None = None) -> list[KVCache]:
    """One for each time that it attends in a pass, in order. The model is left with our attention."""
    caches = []

    def declare(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, window: int, _: Any) -> torch.Tensor:
        caches.append(KVCache(keys.shape[1], keys.shape[2], values.shape[2], window))
        return queries.new_zeros(*queries.shape[:2], values.shape[2])

    model.set_attn_implementation(NAME)
    _run(
        model, declare, input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device) if tokens is None else tokens
    )
    return caches


@torch.inference_mode()
def _run(model: Any, attend: Attend, **inputs: torch.Tensor) -> Any:
    before = _attend.set(attend)
    try:
        return model(**inputs, use_cache=False)
    finally:
        _attend.reset(before)


class PagedDecoder:
    shares_blocks = True

    def __init__(self, model: Any, caches: Sequence[KVCache], backend: Backend, capacity: Capacity) -> None:
        self.block_size = backend.block_size
        self.windows = backend.allocate(caches, capacity).windows
        self._model = model
        self._backend = backend
        self._hooks = Hooks(model)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        tokens, positions, logit_rows = self._backend.begin(spans)
        self._hooks.begin(Segments.find(spans))
        layers = itertools.count()

        def attend(
            q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, _: int, options: AttentionOptions
        ) -> torch.Tensor:
            return self._backend.attend(next(layers), q, k, v, options)

        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "logits_to_keep": logit_rows}
        logits: torch.Tensor = _run(self._model, attend, **inputs).logits[0]
        if len(logits) != len(logit_rows):  # the model ignored `logits_to_keep`
            logits = logits[logit_rows]
        return logits.float()

    def forget(self, sequence: int) -> None:
        """All state is in the blocks."""

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        return self._hooks.adapter(updates, run_alone=lambda tokens: declared_caches(self._model, tokens))
