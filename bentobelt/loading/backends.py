"""The backend for a device. On a GPU, Triton's must first pass a check against the reference."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch

from bentobelt.checkpoints.stacks import matrix_name
from bentobelt.graph.fusion import GATES
from bentobelt.graph.nodes import KVCache
from bentobelt.graph.program import Program
from bentobelt.kernels import transfers
from bentobelt.kernels.batch import Span, block_tables, fed_token
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.interface import Backend, Capacity, Decoder, Sampler
from bentobelt.kernels.reference import cache as reference_cache
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.sampling import TorchSampler
from bentobelt.kernels.self_check import passes
from bentobelt.loading import probe
from bentobelt.loading.encoder_decoder import decoder_of
from bentobelt.loading.options import LoadOptions
from bentobelt.loading.sizing import CacheSize
from bentobelt.loading.tuned import load_program

SAMPLER_CHECK_TOKENS = 1500
MakeDecoder = Callable[[Backend, Capacity], Decoder]


def sampler(device: torch.device, threads: int) -> Sampler:
    if device.type != "cpu":
        return checked_sampler(device)
    from bentobelt.kernels.cpu.backend import CpuSampler

    return CpuSampler(threads)


def hardware(device: torch.device) -> str:
    """All about the hardware that could change what the kernels compute."""
    if device.type != "cpu":
        return f"{device.type} {torch.cuda.get_device_name(device)}"
    from bentobelt.kernels.cpu.isa import FEATURES, ISA

    return f"cpu {ISA.name} numba {version('numba')} {' '.join(sorted(FEATURES))}"


def fastest_on_cpu(stored: torch.dtype) -> torch.dtype:
    from bentobelt.kernels.cpu.weights import fastest

    return fastest(stored)


def cache_size(caches: Sequence[KVCache], dtype: torch.dtype, options: LoadOptions, state_size: int = 0) -> CacheSize:
    """As the device's backend will lay them out."""
    token_bytes = reference_cache.token_bytes
    if options.device.type == "cpu":
        from bentobelt.kernels.cpu.kv import token_bytes
    sized = partial(token_bytes, dtype=dtype, int8=options.cache_dtype == "int8")
    layout = CacheLayout.plan(caches, sized, options.frees_windows)
    return CacheSize(max(1, layout.token_bytes), layout.windows, state_size * torch.float32.itemsize)


def for_products(dtype: torch.dtype, device: torch.device, threads: int) -> Backend:
    if device.type != "cpu":
        return checked_products(dtype, device)
    from bentobelt.kernels.cpu.backend import CpuBackend

    return CpuBackend(dtype, threads)


def checked_backend(make: MakeDecoder, dtype: torch.dtype, options: LoadOptions, graphs: bool = True) -> Backend:
    """On a GPU, `make` builds the model that the check runs."""
    if options.device.type == "cpu":
        return for_products(dtype, options.device, options.threads)
    return checked_triton(make, dtype, options.device, options.cache_dtype == "int8", graphs)


def checked_products(dtype: torch.dtype, device: torch.device) -> ReferenceBackend:
    """Triton's if it builds and its gates agree with the reference. It checks each kind of quantized weight later."""
    reference = ReferenceBackend(dtype, device)
    both = torch.linspace(-4, 4, 64, device=device, dtype=dtype).view(2, -1)

    def check() -> None:
        for gate in GATES:
            found = triton_backend(dtype, device, graphs=False).gated(both, gate)
            torch.testing.assert_close(found, reference.gated(both, gate), atol=0.1, rtol=0.02)

    return triton_backend(dtype, device, graphs=False) if passes("Triton's products", check) else reference


def checked_sampler(device: torch.device) -> TorchSampler:
    """Triton's if it builds, and keeps the tokens that PyTorch's does."""
    weights = torch.linspace(0, -12, SAMPLER_CHECK_TOKENS, device=device).exp().repeat(2, 1)
    top_k = torch.tensor([[0], [300]], device=device)
    top_p = torch.tensor([[0.9], [0.5]], device=device)

    def check() -> None:
        samplers = (_triton_sampler(), TorchSampler())
        torch.testing.assert_close(*(each.keep_top(weights, top_k, top_p, SAMPLER_CHECK_TOKENS) for each in samplers))

    return _triton_sampler() if passes("Triton's sampler for top_p", check) else TorchSampler()


def checked_feed(backend: ReferenceBackend, decoder: Decoder) -> Callable[[torch.Tensor], None] | None:
    """Its `feed`, if tokens go up to the device, into a step, and down again with no wait but the last."""

    @torch.inference_mode()
    def check() -> None:
        backend.feed(transfers.to_device(np.array([7, 8, 9]), backend.device))
        span = Span(-1, [fed_token(2), 5, fed_token(0)], 0, block_tables(decoder, [0]), logit_count=0)
        tokens = transfers.to_host(backend.begin([span]).tokens)
        transfers.Fence(backend.device, time.monotonic).wait()
        torch.testing.assert_close(tokens.tolist(), [9, 5, 7])

    return backend.feed if passes("overlapping steps", check) else None


def checked_triton(
    make: MakeDecoder, dtype: torch.dtype, device: torch.device, int8_cache: bool = False, graphs: bool = True
) -> ReferenceBackend:
    """Triton with graphs, or Triton alone, or the reference: the first that builds and agrees with the last."""
    capacity = replace(probe.CAPACITY, int8_cache=int8_cache)
    expected = probe.mixed_logits(make(ReferenceBackend(dtype, device), capacity), probe.LONG_STEPS)
    # The last bit of a key can tip it to the next of 256 levels.
    precision = torch.float16 if int8_cache and dtype == torch.float32 else dtype

    def check(graphs: bool) -> None:
        """Steps this small are split along the context, and large ones are not. So it is run both ways."""
        unsplit: Any = triton_backend(dtype, device, graphs=False)
        unsplit.card = unsplit.card._replace(processors=0)
        for backend in (triton_backend(dtype, device, graphs), unsplit):
            probe.check_logits(make(backend, capacity), expected, precision, probe.LONG_STEPS)

    try:
        if graphs and passes("CUDA graphs", partial(check, graphs=True)):
            return triton_backend(dtype, device, graphs=True)
        if passes("Triton kernels", partial(check, graphs=False)):
            return triton_backend(dtype, device, graphs=False)
        return ReferenceBackend(dtype, device)
    finally:
        gc.collect()  # the check's graphs are in cycles, and would hold their memory and their stream


def on_random_weights(program: Program, backend: Backend, capacity: Capacity) -> Decoder:
    return decoder_of(load_program(program, random_weights(program), backend), backend, capacity)


def random_weights(program: Program) -> dict[str, torch.Tensor]:
    """They are the same each time."""
    chance = torch.Generator().manual_seed(0)
    weights: dict[str, torch.Tensor] = {}
    for module in program.modules:
        shape = (module.outputs, module.inputs // module.taps, module.taps) if module.taps else module[1:3]
        names = [f"{module.name}.weight"]
        if module.experts:
            names = [matrix_name(module, expert) for expert in range(module.experts)]
        weights |= {name: torch.randn(shape, generator=chance) * module.inputs**-0.5 for name in names}
    for norm in program.norms:
        if norm.name:
            weights[f"{norm.name}.weight"] = torch.randn(norm.size, generator=chance) * 0.1 + 1 - norm.offset
    for parameter in program.parameters:
        weights[parameter.name] = torch.randn(parameter.shape, generator=chance) * 0.1 + 0.5
    return weights


def triton_backend(dtype: torch.dtype, device: torch.device, graphs: bool) -> ReferenceBackend:
    from bentobelt.kernels.cuda.backend import TritonBackend
    from bentobelt.kernels.cuda.graphs import Recorder

    return TritonBackend(dtype, device, Recorder() if graphs else None)


def _triton_sampler() -> TorchSampler:
    from bentobelt.kernels.cuda.sampling import TritonSampler

    return TritonSampler()
