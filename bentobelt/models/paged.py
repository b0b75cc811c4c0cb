"""The paged path: transformers' modules on packed tokens, with our attention and our cache."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

from bentobelt.kernels.adapters import Stretches
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter
from bentobelt.kernels.pytorch.backend import AttentionOptions
from bentobelt.lowrank import Update
from bentobelt.models.hooks import Hooks
from bentobelt.models.interface import Unsupported
from bentobelt.models.paged_kernels import PagedCache, PagedKernels

NAME = "bentobelt"

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, AttentionOptions], torch.Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")  # not every model passes its kwargs down


@dataclass(frozen=True)
class _Mask:
    """Stands in for a mask. Some models tell of their windows in no other way."""

    window: int = 0
    segment: int = 0


def _mask(local_size: int | None = None, config: Any = None, **_: Any) -> _Mask:
    if not local_size:
        return _Mask()
    if local_size == getattr(config, "attention_chunk_size", None):
        return _Mask(segment=local_size)
    return _Mask(window=local_size)


def _attention(
    _: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any = None, **given: Any
) -> tuple[torch.Tensor, None]:
    """As transformers calls it: [1, heads, rows, dim] in, and out [1, rows, heads, dim] and no attention weights."""
    if not isinstance(attention_mask, _Mask):
        raise Unsupported("it makes its own attention mask")
    options = AttentionOptions(
        scale=given.get("scaling") or query.shape[-1] ** -0.5,
        window=attention_mask.window,
        segment=attention_mask.segment,
        softcap=given.get("softcap") or 0,
        sinks=given.get("s_aux"),
    )
    out = _attend.get()(_by_row(query), _by_row(key), _by_row(value), options)
    return out[None], None


def _by_row(heads: torch.Tensor) -> torch.Tensor:
    return heads[0].transpose(0, 1)


def _attend_to_nothing(queries: torch.Tensor, _: torch.Tensor, values: torch.Tensor, __: Any) -> torch.Tensor:
    return queries.new_zeros(*queries.shape[:2], values.shape[2])


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


class PagedDecoder:
    shares_blocks = True

    def __init__(self, model: Any, kernels: PagedKernels) -> None:
        model.set_attn_implementation(NAME)
        self.block_size = kernels.block_size
        self._model = model
        self._kernels = kernels
        self._caches: list[PagedCache] = []  # one for each call of attention in a pass, in order
        self._calls = 0
        self._hooks = Hooks(model)

    @property
    def token_bytes(self) -> int:
        """Known after the first pass."""
        return sum(cache.token_bytes for cache in self._caches)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        self._kernels.begin(spans)
        self._hooks.begin(Stretches.find(spans))
        self._calls = 0
        indices = self._kernels.indices
        output = self._run(
            self._attend,
            input_ids=indices.tokens[None],
            position_ids=indices.positions[None],
            logits_to_keep=indices.logit_rows,
        )
        logits: torch.Tensor = output.logits[0]
        if len(logits) != len(indices.logit_rows):  # the model ignored `logits_to_keep`
            logits = logits[indices.logit_rows]
        return logits.float()

    def forget(self, sequence: int) -> None:
        """All state is in the blocks."""

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        return self._hooks.adapter(updates, run_alone=lambda tokens: self._run(_attend_to_nothing, input_ids=tokens))

    def _run(self, attend: Attend, **inputs: torch.Tensor) -> Any:
        before = _attend.set(attend)
        try:
            return self._model(**inputs, use_cache=False)
        finally:
            _attend.reset(before)

    def _attend(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        if self._calls == len(self._caches):
            _, kv_heads, key_dim = keys.shape
            self._caches.append(self._kernels.cache(kv_heads, key_dim, value_dim=values.shape[2]))
        cache = self._caches[self._calls]
        self._calls += 1
        self._kernels.store(keys, values, cache)
        return self._kernels.paged_attention(queries, cache, options)
