"""What a CUDA graph does, with no GPU.

Capture notes each torch operation and Triton launch, with the tensors and the Python numbers that it is given then.
Replay runs those and nothing else, so the function's own Python never runs again. What would make the host wait for
the device, or send it new data, is refused during capture.
"""

from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

HOST_READS = {"item", "tolist", "numpy", "cpu", "__array__", "__bool__", "__int__", "__index__", "__float__"}
HOST_WRITES = {"tensor", "as_tensor"}
SHAPED_BY_DATA = {"nonzero", "masked_select", "unique"}
HOST_ANSWERS = {"equal", "allclose"}


class CaptureError(RuntimeError):
    pass


def record(function):
    """Stands in for `graphs.Recorder()`."""
    function()  # the real one warms up too
    calls = []

    def note_launch(kernel, grid):
        return lambda *args, **kwargs: calls.append(partial(_launch, kernel, grid, args, kwargs))

    with mock.patch.object(KernelInterface, "__getitem__", note_launch), _RefuseSyncs(), _NoteOperations(calls):
        out = function()

    def replay():
        for call in calls:
            call()
        return out

    return replay


class _RefuseSyncs(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        if name in HOST_READS | HOST_WRITES | SHAPED_BY_DATA | HOST_ANSWERS:
            raise CaptureError(f"{name} cannot be captured")
        if name == "__getitem__" and _has_boolean_mask(args[1]):
            raise CaptureError("indexing by a mask cannot be captured")
        return function(*args, **kwargs or {})


class _NoteOperations(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        self._calls.append(partial(_run_into, result, operation, args, kwargs))
        return result


def _launch(kernel, grid, args, kwargs):
    kernel[grid](*args, **kwargs)


def _run_into(captured, operation, args, kwargs):
    """Results go where they went at capture. Views and operations in place are there already."""
    for target, fresh in zip(_tensors(captured), _tensors(operation(*args, **kwargs)), strict=True):
        if target.data_ptr() != fresh.data_ptr():
            target.copy_(fresh)


def _has_boolean_mask(index):
    return any(each.dtype == torch.bool for each in _tensors(index))


def _tensors(value):
    values = value if isinstance(value, list | tuple) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]
