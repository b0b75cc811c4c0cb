"""Choosing a model's path by trying each against transformers itself.

The probe runs on a tiny copy in float32, and on the CPU even for a model that will not. On the real weights, 16-bit
noise would hide a wrong RoPE scaling, and a reference copy would double the memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from bentobelt import families
from bentobelt.checkpoints.weights import Quantization
from bentobelt.errors import Unsupported
from bentobelt.hf import assembly, tiny_model
from bentobelt.hf.paged import PagedDecoder, declared_caches
from bentobelt.hf.plain import FEEDS, PlainDecoder
from bentobelt.kernels.interface import Backend, Decoder
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.stored import as_stored
from bentobelt.loading import backends, probe
from bentobelt.loading.encoder_decoder import decoder_of
from bentobelt.loading.options import CPU
from bentobelt.loading.probe import CAPACITY, Objection, ProbeResult
from bentobelt.loading.tuned import load_program

AGREES = "a probe of its config agrees with transformers"
FOREIGN = "its weights are quantized in a way that only transformers reads"


@contextmanager
def _only_errors() -> Iterator[None]:
    """transformers' warnings about the tiny model, as that its layers are slow, would be taken for the real one's."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


@_only_errors()
def choose(
    config: Any, device: torch.device, has_foreign_quantization: bool, quantization: Quantization | None
) -> ProbeResult:
    """A quantization is foreign if only transformers reads it. The tiny model has none."""
    foreign = Objection(FOREIGN) if has_foreign_quantization else None
    try:
        candidates = _Candidates(tiny_model.build(config), device)
    except Unsupported as error:
        return ProbeResult("plain", str(error), against_products=_reason(foreign), by_chance=True)

    against_tuned = foreign or candidates.objection(partial(candidates.tuned, quantization))
    if against_tuned is None:
        return ProbeResult("tuned", AGREES)
    not_tuned = f"not tuned, as {against_tuned}"
    if families.is_encoder_decoder(config):
        return ProbeResult("plain", not_tuned, by_chance=True)

    against_products = foreign or candidates.objection(candidates.on_products)
    products_reason = _reason(against_products)

    against_paged = candidates.objection(candidates.paged_on_torch if against_products else candidates.paged)
    if against_paged is None:
        return ProbeResult("paged", f"{not_tuned}; {AGREES}", None, products_reason, candidates.by_chance)

    feed = None
    with suppress(Unsupported):  # a deep random recurrence can be chaotic, so only the real model is refused
        feed = probe.choose_feed(tiny_model.build(config), torch.float32)
    reason = f"{not_tuned}; not paged, as {against_paged}"
    return ProbeResult("plain", reason, feed, products_reason, by_chance=candidates.by_chance or feed != FEEDS[0])


def _reason(objection: Objection | None) -> str | None:
    return objection.reason if objection else None


class _Candidates:
    """A tiny model, and the decoders that can be made of it."""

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

    def tuned(self, quantization: Quantization | None) -> Decoder:
        program = families.record(self._model.config.get_text_config())
        if quantization and quantization.reorders_inputs and program.sparsity:
            raise Unsupported("each of its experts is quantized with its inputs in another order")
        backend = self._backend()
        return decoder_of(load_program(program, self._model.state_dict(), backend), backend, CAPACITY)

    def on_products(self) -> Decoder:
        return PlainDecoder(self._adopted(), "recompute")

    def paged(self) -> Decoder:
        model = self._adopted()
        return PagedDecoder(model, declared_caches(model), self._backend(), CAPACITY)

    def paged_on_torch(self) -> Decoder:
        """This changes the tiny model's attention for good."""
        return PagedDecoder(self._model, declared_caches(self._model), self._backend(), CAPACITY)

    def _adopted(self) -> Any:
        backend = ReferenceBackend(torch.float32, CPU)
        return assembly.adopt(self._model, backend, as_stored(backend), CPU)

    def _backend(self) -> Backend:
        if self._device.type == "cpu":
            return backends.for_products(torch.float32, CPU, threads=1)
        return ReferenceBackend(torch.float32, CPU)
