"""The plain path: transformers' modules and their own cache, one sequence after another."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from bentobelt.hf.adapter_hooks import Hooks
from bentobelt.kernels.adapters import ANY_ROWS, Segment, Segments
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter
from bentobelt.lowrank import Update

# How a model's cache may be continued, best first: by any number of tokens, by one at a time, or not at all.
FEEDS = ("chunks", "tokens", "recompute")
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
MIN_PASS = 16  # tokens that a pass may have, however few its step has


@dataclass
class _State:
    tokens: list[int] = field(default_factory=list)
    fed: int = 0  # how many of the tokens the model has seen
    cache: Any = None
    logits: torch.Tensor | None = None  # of the last tokens that were fed, in case their step is made again
    adapter: Adapter | None = None
    first_pass: int = 0  # its tokens, for a model that takes many only then


class PlainDecoder:
    """Blocks hold nothing here. The scheduler still counts them, which bounds the memory of the caches."""

    block_size = 16
    windows: tuple[int, ...] = (0,)
    shares_blocks = False

    def __init__(self, model: Any, feed: str) -> None:
        self._model = model
        self._feed = feed
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._accepted), "past_key_values")
        # A recurrent model's mask covers only its new tokens, so it is given none.
        self._recurrent = not hasattr(model.config.get_text_config(), "num_attention_heads")
        self._states: dict[int, _State] = {}
        self._hooks = Hooks(model)

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        rows = []
        for span in spans:
            whole = [] if span.adapter is None else [Segment(0, ANY_ROWS, span.adapter)]
            self._hooks.begin(Segments(whole, whole))
            rows += self._advance(span)
        return torch.cat(rows).float() if rows else torch.empty(0, 0)

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        return self._hooks.adapter(updates, run_alone=lambda tokens: self._model(input_ids=tokens))

    def _advance(self, span: Span) -> list[torch.Tensor]:
        """The logits of the span's logit rows, in pieces.

        When a step fails, its spans come again, perhaps shorter. What the model has seen of them it cannot forget,
        so that is kept. Only a cache that was in use at the failure is built anew, in passes no larger than the span.
        """
        state = self._states.setdefault(span.sequence, _State())
        end = span.start + len(span.tokens)
        first_logit_row = end - span.logit_count
        kept = self._kept_logits(state, span)
        if kept is None or self._feed == "recompute":
            kept = []
            state.fed = 0
            state.cache = None
        if end > state.fed:
            state.tokens[span.start :] = span.tokens
        if end <= state.fed or (not span.logit_count and self._feed != "chunks"):
            return kept  # a model that takes many tokens only in its first pass has them saved up for that
        pieces = kept
        state.adapter = span.adapter
        state.logits = None
        while state.fed < end:
            stop = min(end, state.fed + self._pass_tokens(state, span, end))
            logit_count = stop - max(state.fed, first_logit_row)
            try:
                logits = self._run(state, stop, logits_to_keep=max(1, logit_count))  # 0 would keep them all
            except BaseException:
                state.fed = 0
                state.cache = None
                raise
            if logit_count > 0:
                pieces.append(logits[-logit_count:])
        state.logits = torch.cat(pieces) if pieces else None
        return pieces

    def _kept_logits(self, state: _State, span: Span) -> list[torch.Tensor] | None:
        """Of the span's logit rows that have been fed. None if what has been fed does not go with it."""
        end = span.start + len(span.tokens)
        fed_end = min(end, state.fed)
        if fed_end <= span.start:
            return []
        if state.adapter is not span.adapter or state.tokens[span.start : fed_end] != list(
            span.tokens[: fed_end - span.start]
        ):
            return None
        first_row = end - span.logit_count
        if first_row >= fed_end:
            return []
        if state.logits is None or first_row < state.fed - len(state.logits):
            return None
        first_kept = state.fed - len(state.logits)
        return [state.logits[first_row - first_kept : fed_end - first_kept]]

    def _pass_tokens(self, state: _State, span: Span, end: int) -> int:
        if self._feed == "chunks":
            return max(MIN_PASS, len(span.tokens))
        if self._feed == "recompute":
            return end
        if state.fed:
            return 1
        state.first_pass = state.first_pass or end
        return state.first_pass

    def _run(self, state: _State, stop: int, logits_to_keep: int) -> torch.Tensor:
        """Feed the model the tokens up to `stop`."""
        device = self._model.device
        use_cache = self._feed != "recompute"
        optional: dict[str, Any] = {"logits_to_keep": logits_to_keep, "use_cache": use_cache}
        if not self._recurrent:
            optional["attention_mask"] = torch.ones(1, stop, dtype=torch.long, device=device)
        inputs = {name: value for name, value in optional.items() if name in self._accepted}
        inputs["input_ids"] = torch.tensor([state.tokens[state.fed : stop]], device=device)
        if state.cache is not None:
            inputs[self._cache_name] = state.cache
        output = self._model(**inputs)
        state.fed = stop
        if use_cache:
            state.cache = next((output[name] for name in CACHE_NAMES if name in output), None)
        logits: torch.Tensor = output.logits[0]
        return logits
