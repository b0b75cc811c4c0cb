"""Adapters on transformers' modules, for the paged and plain paths. A module is hooked once an adapter has it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from bentobelt.checkpoints.multimodal import text_name
from bentobelt.errors import Unsupported
from bentobelt.hf.replacements.linear import is_conv1d
from bentobelt.kernels.adapters import Segments
from bentobelt.kernels.reference.adapters import DenseAdapter, add_updates
from bentobelt.lowrank import Update, check_update

CHECK_TOKENS = 3


class Hooks:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._step = _Step()
        self._hooked: set[str] = set()

    def adapter(self, updates: Mapping[str, Update], run_alone: Callable[[Tensor], object]) -> DenseAdapter:
        """`run_alone` passes `input_ids` through the model, and changes no cache."""
        modules = {text_name(name): module for name, module in self._model.named_modules()}
        by_name = {text_name(name): [update] for name, update in updates.items()}
        for name, [update] in by_name.items():
            check_update(name, update, _weight_shape(modules.get(name)))
        head = self._model.get_output_embeddings()
        for name in by_name.keys() - self._hooked:
            modules[name].register_forward_hook(self._step.hook(name, is_head=modules[name] is head))
            self._hooked.add(name)
        self._check_calls(set(by_name), run_alone)
        dtype = torch.float32 if self._model.device.type == "cpu" else self._model.dtype
        return DenseAdapter(by_name, dtype, self._model.device)

    def begin(self, segments: Segments) -> None:
        self._step.segments = segments

    def _check_calls(self, names: set[str], run_alone: Callable[[Tensor], object]) -> None:
        """Some models use a module's weight without calling it, or give it only some tokens, as for an expert."""
        self.begin(Segments([], []))
        self._step.rows_seen = {}
        try:
            with torch.inference_mode():
                run_alone(torch.zeros(1, CHECK_TOKENS, dtype=torch.long, device=self._model.device))
            for name in sorted(names):
                if self._step.rows_seen.get(name) != CHECK_TOKENS:
                    raise Unsupported(f"the model does not pass every token through its {name}")
        finally:
            self._step.rows_seen = None


class _Step:
    """What the hooks share. It does not refer to the model, which would then be part of a cycle."""

    def __init__(self) -> None:
        self.segments = Segments([], [])
        self.rows_seen: dict[str, int] | None = None  # by module, while an adapter is checked

    def hook(self, name: str, is_head: bool) -> Callable[[nn.Module, tuple[Tensor, ...], Tensor], Tensor | None]:
        def add(_: nn.Module, inputs: tuple[Tensor, ...], out: Tensor) -> Tensor | None:
            segments = self.segments.of_logit_rows if is_head else self.segments.of_rows
            if self.rows_seen is not None and inputs:
                self.rows_seen[name] = out.shape[:-1].numel()
            if not segments:
                return None
            rows = out.flatten(0, -2)
            add_updates(name, inputs[0].flatten(0, -2), rows, segments)
            return rows.view(out.shape)

        return add


def _weight_shape(module: Any) -> tuple[int, ...] | None:
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    return tuple(module.weight.shape)[::-1] if module is not None and is_conv1d(module) else None
