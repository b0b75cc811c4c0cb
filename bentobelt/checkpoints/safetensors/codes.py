"""From packed codes and their scales to a Quantized."""

import functools
import logging
import math
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.quantized import BITS, MIN_GROUP, Quantized, Transform, Weight

logger = logging.getLogger(__name__)

BYTE_BITS = 8
WORD_BITS = 32

_transforms: WeakValueDictionary[bytes, Transform] = WeakValueDictionary()


def words_for(count: int, bits: int) -> int:
    return math.ceil(count * bits / WORD_BITS)


def unpack(packed: Tensor, bits: int, count: int) -> Tensor:
    """uint8 [rows, count], from rows that are each a little-endian stream of codes with no gaps."""
    stream = packed.contiguous().flatten().view(torch.uint8).view(len(packed), -1)
    period = math.lcm(bits, BYTE_BITS)  # after this many bits, a code starts on a byte again
    period_bytes = period // BYTE_BITS
    if stream.shape[1] % period_bytes:
        stream = functional.pad(stream, (0, -stream.shape[1] % period_bytes))
    periods = stream.unflatten(1, (-1, period_bytes))
    codes = []
    for first_bit in range(0, period, bits):
        byte, shift = divmod(first_bit, BYTE_BITS)
        code = periods[..., byte] >> shift
        if shift + bits > BYTE_BITS:
            code |= periods[..., byte + 1] << (BYTE_BITS - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(1)[:, :count]


def in_groups(
    codes: Tensor,
    bits: int,
    scales: Tensor,
    groups: Tensor,
    zeros: Tensor | int = 0,
    levels: tuple[float, ...] | None = None,
) -> Weight:
    """`scales` and `zeros` are [outputs, groups]. `groups` tells each column's, in any order and of any sizes."""
    transform = None
    if (groups.diff() < 0).any():
        groups, order = groups.sort(stable=True)
        codes = codes.gather(1, order.expand_as(codes))
        transform = _transforms.setdefault(order.numpy().tobytes(), Transform(order))

    zero, offsets = _zero_and_offsets(zeros, scales)
    size = math.gcd(*groups.bincount().tolist())  # unequal groups are cut into equal ones
    if size < len(groups) and size % MIN_GROUP:
        _warn_of_floats(size)
        weights = codes.float() if levels is None else torch.tensor(levels, device="cpu")[codes.int()]
        weights = (weights - zero) * scales[:, groups]
        if offsets is not None:
            weights += offsets[:, groups]
        return transform.fold(weights) if transform else weights
    return Quantized(
        codes=codes.contiguous(),
        bits=min(each for each in BITS if each >= bits),
        scales=scales.index_select(1, groups[::size]),
        offsets=None if offsets is None else offsets.index_select(1, groups[::size]),
        zero=zero,
        levels=levels,
        transform=transform,
    )


def _zero_and_offsets(zeros: Tensor | int, scales: Tensor) -> tuple[int, Tensor | None]:
    """Offsets take memory and time, so there are none if one zero point will do."""
    if isinstance(zeros, int):
        return zeros, None
    if zeros.min() == zeros.max():
        return int(zeros.min()), None
    return 0, -scales * zeros


@functools.cache
def _warn_of_floats(size: int) -> None:
    logger.warning("Weights in groups of %d are kept as floats: only multiples of %d stay quantized", size, MIN_GROUP)
