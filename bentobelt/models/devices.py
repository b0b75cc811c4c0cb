"""The kernels for a device. On a GPU they must first pass a check against the PyTorch ones."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import numpy as np
import torch

from bentobelt.errors import brief
from bentobelt.kernels import transfers
from bentobelt.kernels.batch import Span, fed_token
from bentobelt.kernels.interface import Capacity, Kernels, Products, Sampler
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.kernels.pytorch.products import ACTIVATIONS, TorchProducts
from bentobelt.kernels.pytorch.sampling import TorchSampler
from bentobelt.models import probe, tuned
from bentobelt.models import specimen as specimens
from bentobelt.models.description import Description
from bentobelt.models.interface import Decoder
from bentobelt.models.paged_kernels import PagedKernels

logger = logging.getLogger(__name__)

SAMPLER_CHECK_TOKENS = 1500
MakeDecoder = Callable[[TorchKernels], Decoder]


def sampler(device: torch.device, vocabulary: int, threads: int) -> Sampler:
    if device.type != "cpu":
        return checked_sampler(device)
    from bentobelt.kernels.cpu.backend import CpuSampler

    return CpuSampler(vocabulary, threads)


def hardware(device: torch.device) -> str:
    """All about the hardware that could change what the kernels compute."""
    if device.type != "cpu":
        return f"{device.type} {torch.cuda.get_device_name(device)}"
    from bentobelt.kernels.cpu.isa import FEATURES, ISA

    return f"cpu {ISA.name} numba {version('numba')} {' '.join(sorted(FEATURES))}"


def fastest_on_cpu(stored: torch.dtype) -> torch.dtype:
    from bentobelt.kernels.cpu.weights import fastest

    return fastest(stored)


def tuned_kernels(
    description: Description, dtype: torch.dtype, capacity: Capacity, device: torch.device, threads: int
) -> Kernels:
    if device.type != "cpu":
        return checked_kernels(specimen(description), dtype, capacity, device)
    from bentobelt.kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, capacity, threads)


def products(dtype: torch.dtype, device: torch.device, threads: int) -> Products:
    if device.type != "cpu":
        return checked_products(dtype, device)
    from bentobelt.kernels.cpu.products import CpuProducts

    return CpuProducts(dtype, threads)


def paged_kernels(
    make_decoder: MakeDecoder, dtype: torch.dtype, capacity: Capacity, device: torch.device, threads: int
) -> PagedKernels:
    if device.type != "cpu":
        return checked_kernels(make_decoder, dtype, capacity, device, graphs=False)
    from bentobelt.kernels.cpu.paged import CpuAttention

    return CpuAttention(dtype, capacity, threads)


def trial_paged_kernels(dtype: torch.dtype, device: torch.device, int8_cache: bool) -> PagedKernels:
    """With room for the probe's prompts, and a cache that takes as much for a token as that of `paged_kernels`."""
    capacity = replace(probe.CAPACITY, int8_cache=int8_cache)
    if device.type != "cpu":
        return TorchKernels(dtype, capacity, device)
    from bentobelt.kernels.cpu.paged import CpuAttention

    return CpuAttention(dtype, capacity, threads=1)


def checked_products(dtype: torch.dtype, device: torch.device) -> TorchProducts:
    """Triton's if they build and their gate agrees with PyTorch's. They check each kind of narrow weight later."""
    plain = TorchProducts(dtype, device)
    both = torch.linspace(-4, 4, 64, device=device, dtype=dtype).view(2, -1)
    try:
        from bentobelt.kernels.cuda.products import TritonProducts

        fast = TritonProducts(dtype, device)
        for activation in ACTIVATIONS:
            torch.testing.assert_close(fast.gated(both, activation), plain.gated(both, activation), atol=0.1, rtol=0.02)
    except Exception as failure:
        logger.warning("Going on without Triton's products, which will be slower: %s", brief(failure))
        return plain
    return fast


def checked_sampler(device: torch.device) -> TorchSampler:
    """Triton's if it builds, and keeps the tokens that PyTorch's does."""
    plain = TorchSampler()
    weights = torch.linspace(0, -12, SAMPLER_CHECK_TOKENS, device=device).exp().repeat(2, 1)
    top_k = torch.tensor([[0], [300]], device=device)
    top_p = torch.tensor([[0.9], [0.5]], device=device)
    try:
        from bentobelt.kernels.cuda.sampling import TritonSampler

        fast = TritonSampler()
        kept = [each.keep_top(weights, top_k, top_p, SAMPLER_CHECK_TOKENS) for each in (fast, plain)]
        torch.testing.assert_close(*kept)
    except Exception as failure:
        logger.warning("Going on without Triton's sampler, so top_p will be slower: %s", brief(failure))
        return plain
    return fast


def checked_feed(kernels: TorchKernels) -> Callable[[torch.Tensor], None] | None:
    """Their `feed`, if tokens go up to the device, into a step, and down again with no wait but the last."""
    try:
        with torch.inference_mode():
            kernels.feed(transfers.to_device(np.array([7, 8, 9]), kernels.device))
            kernels.begin([Span(-1, [fed_token(2), 5, fed_token(0)], 0, [0], logit_count=0)])
            tokens = transfers.to_host(kernels.indices.tokens)
        transfers.Fence(kernels.device, time.monotonic).wait()
        torch.testing.assert_close(tokens.tolist(), [9, 5, 7])
    except Exception as failure:
        logger.warning("Going on without overlapping steps, which will be slower: %s", brief(failure))
        return None
    return kernels.feed


def checked_kernels(
    make_decoder: MakeDecoder, dtype: torch.dtype, capacity: Capacity, device: torch.device, graphs: bool = True
) -> TorchKernels:
    """Triton with graphs, or Triton alone, or PyTorch: the first that builds and agrees with the last."""
    small = replace(probe.CAPACITY, int8_cache=capacity.int8_cache)
    expected = probe.mixed_logits(make_decoder(TorchKernels(dtype, small, device)))
    # The last bit of a key can tip it to the next of 256 levels.
    precision = torch.float16 if capacity.int8_cache and dtype == torch.float32 else dtype

    def trial(graphs: bool) -> Decoder:
        return make_decoder(_triton(dtype, small, device, graphs))

    def passes(name: str, graphs: bool) -> bool:
        objection = probe.disagreement(partial(trial, graphs), expected, precision)
        if objection is not None:
            logger.warning("Going on without %s, which will be slower: in the self-check, %s", name, objection)
        return objection is None

    if graphs and passes("CUDA graphs", graphs=True):
        return _triton(dtype, capacity, device, graphs=True)
    if passes("Triton kernels", graphs=False):
        return _triton(dtype, capacity, device, graphs=False)
    return TorchKernels(dtype, capacity, device)


def _triton(dtype: torch.dtype, capacity: Capacity, device: torch.device, graphs: bool) -> TorchKernels:
    from bentobelt.kernels.cuda.backend import TritonKernels
    from bentobelt.kernels.cuda.graphs import Recorder

    return TritonKernels(dtype, capacity, device, Recorder() if graphs else None)


def specimen(description: Description) -> MakeDecoder:
    small = specimens.describe(description)
    weights = specimens.weights(small)
    return lambda kernels: tuned.TunedDecoder(small, weights, kernels, probe.CAPACITY.context)
