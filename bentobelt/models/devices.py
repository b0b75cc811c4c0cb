"""The kernels for a device. On a GPU they must first pass a check against the PyTorch reference."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

import torch

from bentobelt.kernels.interface import Capacity, Kernels, Sampler
from bentobelt.kernels.reference import TorchKernels, TorchSampler
from bentobelt.models import probe, tuned
from bentobelt.models.interface import Decoder

logger = logging.getLogger(__name__)
Build = Callable[[Any], Decoder]  # from kernels


def sampler(device: torch.device, vocabulary: int, threads: int) -> Sampler:
    if device.type != "cpu":
        return TorchSampler()
    from bentobelt.kernels.cpu.backend import CpuSampler

    return CpuSampler(vocabulary, threads)


def describe(device: torch.device) -> str:
    """All about the hardware that could change what the kernels compute."""
    if device.type != "cpu":
        return f"{device.type} {torch.cuda.get_device_name(device)}"
    from bentobelt.kernels.cpu.isa import FEATURES, ISA

    return f"cpu {ISA.name} numba {version('numba')} {' '.join(sorted(FEATURES))}"


def fastest_on_cpu(stored: torch.dtype) -> torch.dtype:
    from bentobelt.kernels.cpu.backend import fastest

    return fastest(stored)


def tuned_kernels(config: Any, dtype: torch.dtype, capacity: Capacity, device: torch.device, threads: int) -> Kernels:
    if device.type != "cpu":
        return checked_kernels(specimen(config), dtype, capacity, device)
    from bentobelt.kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, capacity, threads)


def paged_kernels(decoder: Build, dtype: torch.dtype, capacity: Capacity, device: torch.device) -> TorchKernels:
    if device.type == "cpu":
        return TorchKernels(dtype, capacity, device)
    return checked_kernels(decoder, dtype, capacity, device, graphs=False)


def checked_kernels(
    decoder: Build, dtype: torch.dtype, capacity: Capacity, device: torch.device, graphs: bool = True
) -> TorchKernels:
    """Triton with graphs, or Triton alone, or the reference: the first that builds and agrees with the last."""
    expected = probe.mixed_logits(decoder(TorchKernels(dtype, probe.CAPACITY, device)))
    for capturing in (True, False) if graphs else (False,):
        trial = partial(_triton, dtype, device=device, graphs=capturing)
        reason = probe.disagreement(lambda: decoder(trial(probe.CAPACITY)), expected, dtype)  # noqa: B023
        if not reason:
            return trial(capacity)
        name = "CUDA graphs" if capturing else "Triton kernels"
        logger.warning("Going on without %s, which will be slower: in the self-check, %s", name, reason)
    return TorchKernels(dtype, capacity, device)


def _triton(dtype: torch.dtype, capacity: Capacity, device: torch.device, graphs: bool) -> TorchKernels:
    from bentobelt.kernels.cuda.backend import Recorder, TritonKernels

    return TritonKernels(dtype, capacity, device, Recorder() if graphs else None)


def specimen(config: Any) -> Build:
    """Two random layers with this model's heads, which are what the attention kernels are compiled for."""
    heads, dim, hidden = config.num_attention_heads, tuned.head_dim(config), 96
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    small = SimpleNamespace(
        model_type="qwen3" if config.model_type == "qwen3" else "qwen2",
        **{"hidden_size": hidden, "intermediate_size": hidden, "vocab_size": hidden, "tie_word_embeddings": True},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim, "rms_norm_eps": 1e-5},
        **{"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 7},
        rope_parameters={"rope_theta": 1e4},
    )
    layer = {
        **{f"self_attn.{part}_proj": ((heads if part == "q" else kv_heads) * dim, hidden) for part in "qkv"},
        **{f"self_attn.{part}_norm": (dim,) for part in "qk"},
        **{f"mlp.{part}_proj": (hidden, hidden) for part in ("gate", "up", "down")},
        **{
            "self_attn.o_proj": (hidden, heads * dim),
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
        },
    }
    shapes = {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (hidden, hidden), "norm": (hidden,)}
    chance = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(shape, generator=chance) * shape[-1] ** -0.5 for name, shape in shapes.items()}
    weights = {f"model.{name}.weight": each + (each.ndim == 1) for name, each in noise.items()}
    return lambda kernels: tuned.TunedDecoder(small, weights.get, kernels, probe.CAPACITY.context)
