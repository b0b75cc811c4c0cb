"""Trying this device's products on each kind of weight that a model has, which its float32 miniature has not."""

import torch

from bentobelt.kernels.interface import Products
from bentobelt.models import calibration, devices, matrices
from bentobelt.models.interface import Unsupported
from bentobelt.models.options import CPU
from bentobelt.models.precision import Precision
from bentobelt.models.stored import StoredMatrix
from bentobelt.quantized import Quantized, Weight, as_floats

OUTPUTS = 64
ROW_COUNTS = (1, 40)  # a stream and a prompt may take different kernels
TOLERANCE = 0.1  # of the product's length
TOLERANCE_AT_4_BITS = 0.25


class KindCheck:
    def __init__(self, precision: Precision, device: torch.device) -> None:
        self._precision = precision
        self._device = device
        self._passed: set[object] = set()

    def check(self, weight: Weight) -> None:
        """Raises Unsupported if this kind, as it will be held, gives wrong products. Each is tried only once."""
        kind = _kind(weight)
        if kind in self._passed:
            return
        chance = torch.Generator().manual_seed(0)
        rounding_bits = self._precision.rounding_bits
        is_rounded = rounding_bits is not None and not (isinstance(weight, Quantized) and weight.bits <= rounding_bits)
        sample = weight[:OUTPUTS]
        if is_rounded or not isinstance(weight, Quantized):  # only on even noise is the error of rounding known
            sample = torch.randn(OUTPUTS, weight.shape[1], generator=chance)
        error = self._error(sample, torch.randn(max(ROW_COUNTS), weight.shape[1], generator=chance))
        if not error <= (TOLERANCE_AT_4_BITS if is_rounded and rounding_bits == 4 else TOLERANCE):
            described = f"{sample.bits}-bit weights" if isinstance(sample, Quantized) else self._precision
            raise Unsupported(f"on {self._device}, our kernels for {described} fail their check: off by {error:.0%}")
        self._passed.add(kind)

    def _error(self, sample: Weight, x: torch.Tensor) -> float:
        precision = self._precision
        expected = x @ as_floats(sample).T
        if not expected.isfinite().all():
            raise Unsupported("its weights have scales that are not finite")
        stored = StoredMatrix("sample", read=lambda: [sample])

        def measure(gauge: calibration.Gauge) -> None:
            gauge.multiply(x, gauge.make(stored))

        products: Products = devices.products(precision.dtype, self._device, 1)
        recipe = matrices.Recipe(precision.rounding_bits, None, dequantize=precision.dequantizes)
        with matrices.making(products, recipe, measure, lambda count: None) as make:
            matrix = make(stored)
        if self._device != CPU:
            x = x.to(self._device, precision.dtype)
        errors = []
        for count in ROW_COUNTS:
            found = products.multiply(x[:count], matrix).float().cpu()
            errors.append((found - expected[:count]).norm() / expected[:count].norm().clamp(min=1e-20))
        return float(torch.stack(errors).max())


def _kind(weight: Weight) -> object:
    if not isinstance(weight, Quantized):
        return "floats"
    group = 0 if weight.group == weight.shape[1] else weight.group
    present = [each is not None for each in (weight.offsets, weight.scale_multipliers, weight.transform)]
    return (weight.bits, group, weight.zero, weight.levels, *present)
