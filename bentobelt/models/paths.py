"""Choosing a model's path by trying each against transformers itself.

The trial runs on a miniature in float32, and on the CPU even for a model that will not. On the real weights, 16-bit
noise would hide a wrong RoPE scaling, and a reference copy would double the memory.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from bentobelt.kernels.interface import Kernels
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.kernels.pytorch.products import TorchProducts
from bentobelt.models import assembly, devices, families, matrices, miniature, probe
from bentobelt.models.interface import Decoder, Unsupported
from bentobelt.models.options import CPU
from bentobelt.models.paged import PagedDecoder
from bentobelt.models.plain import FEEDS, PlainDecoder
from bentobelt.models.probe import CAPACITY, Objection
from bentobelt.models.tuned import TunedDecoder
from bentobelt.models.verdict import Verdict

AGREES = "its logits agree with transformers"
FOREIGN = "its weights are quantized in a way that only transformers reads"


def choose(config: Any, device: torch.device, has_foreign_quantization: bool) -> Verdict:
    """A quantization is foreign if only transformers reads it. The miniature has none."""
    foreign = Objection(FOREIGN) if has_foreign_quantization else None
    try:
        trial = _Trial(miniature.build(config), device)
    except Unsupported as error:
        return Verdict("plain", str(error), against_products=_reason(foreign), by_chance=True)

    against_tuned = foreign or trial.objection(trial.tuned)
    if against_tuned is None:
        return Verdict("tuned", AGREES)
    not_tuned = f"not tuned, as {against_tuned}"

    against_products = foreign or trial.objection(trial.on_products)
    products_reason = _reason(against_products)

    against_paged = trial.objection(trial.paged_on_torch if against_products else trial.paged)
    if against_paged is None:
        return Verdict("paged", f"{not_tuned}; {AGREES}", None, products_reason, trial.by_chance)

    feed = None
    with suppress(Unsupported):  # a deep random recurrence can be chaotic, so only the real model is refused
        feed = probe.choose_feed(miniature.build(config), torch.float32)
    reason = f"{not_tuned}; not paged, as {against_paged}"
    return Verdict("plain", reason, feed, products_reason, by_chance=trial.by_chance or feed != FEEDS[0])


def _reason(objection: Objection | None) -> str | None:
    return objection.reason if objection else None


class _Trial:
    """A miniature, and the decoders that can be made of it."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.by_chance = False  # whether any objection was
        self._model = model
        self._device = device
        self._expected = probe.reference_logits(model)

    def objection(self, make: Callable[[], Decoder]) -> Objection | None:
        objection = probe.disagreement(make, self._expected)
        if objection and objection.by_chance:
            self.by_chance = True
        return objection

    def tuned(self) -> Decoder:
        description = families.describe(self._model.config)
        kernels: Kernels = TorchKernels(torch.float32, CAPACITY, CPU)
        if self._device.type == "cpu":
            kernels = devices.tuned_kernels(description, torch.float32, CAPACITY, CPU, threads=1)
        return TunedDecoder(description, self._model.state_dict(), kernels, CAPACITY.context)

    def on_products(self) -> Decoder:
        return PlainDecoder(self._adopted(), "recompute")

    def paged(self) -> Decoder:
        return PagedDecoder(self._adopted(), self._attention())

    def paged_on_torch(self) -> Decoder:
        """This changes the miniature's attention for good."""
        return PagedDecoder(self._model, self._attention())

    def _adopted(self) -> Any:
        products = TorchProducts(torch.float32, CPU)
        return assembly.adopt(self._model, products, matrices.as_stored(products), CPU)

    def _attention(self) -> Any:
        if self._device.type == "cpu":
            return devices.trial_paged_kernels(torch.float32, CPU, int8_cache=False)
        return TorchKernels(torch.float32, CAPACITY, CPU)
