"""The plain path: transformers' modules and their own cache, one sequence after another."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from bentobelt.kernels.batch import Span

# How a model's cache may be continued, best first: by any number of tokens, by one at a time, or not at all.
FEEDS = ("chunks", "tokens", "recompute")
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _State:
    tokens: list[int] = field(default_factory=list)
    fed: int = 0
    cache: Any = None


class PlainDecoder:
    """Blocks hold nothing here. The scheduler still counts them, which bounds the memory of the caches."""

    block_size = 16
    shares_blocks = False

    def __init__(self, model: Any, feed: str) -> None:
        self._model, self._feed = model, feed
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._accepted), "past_key_values")
        # A recurrent model's mask covers only its new tokens, so it is given none.
        self._recurrent = not hasattr(model.config.get_text_config(), "num_attention_heads")
        self._states: dict[int, _State] = {}

    @torch.inference_mode()
    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        rows = [logits for span in spans for logits in self._advance(span)]
        return torch.cat(rows).float() if rows else torch.empty(0, 0)

    def forget(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    def _advance(self, span: Span) -> list[torch.Tensor]:
        state = self._states.setdefault(span.sequence, _State())
        if span.start < len(state.tokens) or self._feed == "recompute":
            state.fed, state.cache = 0, None
        state.tokens[span.start :] = span.tokens
        end, logits = len(state.tokens), []
        while state.fed < end and (span.logit_rows or self._feed == "chunks"):
            stop = state.fed + 1 if state.fed and self._feed == "tokens" else end
            wanted = max(0, stop - max(state.fed, end - span.logit_rows))
            rows = self._run(state, stop, max(1, wanted))
            logits += [rows[-wanted:]] if wanted else []
        return logits

    def _run(self, state: _State, stop: int, wanted: int) -> torch.Tensor:
        device, caching = self._model.device, self._feed != "recompute"
        inputs = {"input_ids": torch.tensor([state.tokens[state.fed : stop]], device=device)}
        optional: dict[str, Any] = {"logits_to_keep": wanted, "use_cache": caching}
        if not self._recurrent:
            optional["attention_mask"] = torch.ones(1, stop, dtype=torch.long, device=device)
        if state.cache is not None:
            inputs[self._cache_name] = state.cache
        output = self._model(**inputs, **{name: value for name, value in optional.items() if name in self._accepted})
        state.fed, state.cache = stop, next((output[name] for name in CACHE_NAMES if caching and name in output), None)
        logits: torch.Tensor = output.logits[0]
        return logits
