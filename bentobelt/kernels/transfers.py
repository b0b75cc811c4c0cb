"""Copies between the host and a device that the host does not wait for. On a CPU, all is done at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def to_device(array: NDArray[Any], device: torch.device, into: Tensor | None = None) -> Tensor:
    """A copy from memory that is not pinned would wait for all that the device has yet to do."""
    on_host = torch.from_numpy(array)
    if device.type == "cuda":
        on_host = on_host.pin_memory()
    if into is None:
        return on_host.to(device, non_blocking=True)
    return into[: len(on_host)].copy_(on_host, non_blocking=True)


def rows_of(tensor: Tensor, rows: Sequence[int]) -> Tensor:
    """`rows` are in rising order. If they are all of them, the tensor itself is returned."""
    if len(rows) == len(tensor):
        return tensor
    return tensor.index_select(0, to_device(np.array(rows, np.int64), tensor.device))


def to_host(tensor: Tensor) -> Tensor:
    """It may be read only once a later Fence has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Fence:
    """The point in a device's work that the host has given it so far."""

    def __init__(self, device: torch.device, clock: Callable[[], float]) -> None:
        self._time = clock()
        self._event = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Fence") -> float:
        """Of the device's time. It must have passed both."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000
