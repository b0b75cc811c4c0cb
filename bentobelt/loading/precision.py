"""From the setting `dtype` to how a model's weights are held."""

from dataclasses import dataclass
from typing import Literal

import torch

from bentobelt.checkpoints.weights import Quantization
from bentobelt.errors import Unsupported
from bentobelt.loading import backends
from bentobelt.loading.inspection import ModelInfo
from bentobelt.loading.options import LoadOptions

ROUNDED_BITS: dict[str, Literal[4, 8]] = {"int8": 8, "int4": 4}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of the matrices that are not quantized, and of the KV cache
    quantization: str | None = None  # the checkpoint's
    rounding_bits: Literal[4, 8] | None = None
    dequantizes: bool = False  # whether its quantized matrices are held in `dtype` too

    @property
    def is_quantized(self) -> bool:
        """Whether it has weights of 8 bits or fewer."""
        return self.rounding_bits is not None or (self.quantization is not None and not self.dequantizes)

    def __str__(self) -> str:
        name = str(self.dtype).removeprefix("torch.")
        if self.rounding_bits:
            name = f"int{self.rounding_bits}"
        if self.quantization is None:
            return name
        if self.rounding_bits:
            return f"{self.quantization}, with wider matrices rounded to {name}"
        if self.dequantizes:
            return f"{name}, dequantized from {self.quantization}"
        return self.quantization


def choose(info: ModelInfo, quantization: Quantization | None, options: LoadOptions) -> Precision:
    """Raises Unsupported for a setting that cannot be honoured."""
    rounding_bits = ROUNDED_BITS.get(options.dtype)
    # A CPU has no kernels for FP8, and rounding it to integers would change the answers unasked.
    widens_fp8 = bool(quantization and quantization.has_fp8 and options.device.type == "cpu")
    if options.dtype != "auto" and not rounding_bits:
        dtype = getattr(torch, options.dtype)
    elif options.device.type == "cpu":
        dtype = _default_on_cpu(info, is_quantized=bool(rounding_bits or (quantization and not widens_fp8)))
    else:
        dtype = _default_on_gpu(info)
    precision = Precision(dtype, rounding_bits=rounding_bits)
    if quantization:
        dequantizes = not rounding_bits and (widens_fp8 or options.dtype == "float32")
        precision = Precision(dtype, quantization.name, rounding_bits, dequantizes)
    _check(precision, info, options)
    return precision


def _default_on_cpu(info: ModelInfo, is_quantized: bool) -> torch.dtype:
    if info.probed.against_products:  # torch does the sums, and is slow at 16 bits
        return torch.float32
    if is_quantized or info.encoder:  # what stays in 16 bits is more exact so than in bfloat16
        return backends.fastest_on_cpu(torch.float16)
    return backends.fastest_on_cpu(getattr(torch, info.stored_dtype))


def _default_on_gpu(info: ModelInfo) -> torch.dtype:
    prefers_float16 = info.stored_dtype == "float16" and not info.overflows_float16
    if not prefers_float16 and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32 if info.overflows_float16 else torch.float16


def _check(precision: Precision, info: ModelInfo, options: LoadOptions) -> None:
    probed = info.probed
    if options.dtype == "int16" and options.device.type != "cpu":
        raise Unsupported(f"dtype int16 is for a CPU, not for {options.device}")
    if options.dtype == "float16" and options.device.type != "cpu" and info.overflows_float16:
        raise Unsupported("on a GPU its values overflow dtype float16: take auto")
    if options.cache_dtype == "int8" and probed.path == "plain":
        raise Unsupported("kv_cache_dtype int8 is not for the plain path, where the model keeps its own cache")
    needs_products = precision.quantization or options.dtype in ("int16", *ROUNDED_BITS)
    if needs_products and probed.against_products:
        wanted = precision.quantization or f"dtype {options.dtype}"
        raise Unsupported(f"{wanted} needs our matrix products, which it cannot use, as {probed.against_products}")
