"""Values on their way between processes. The memory of an array or a tensor is sent from where it lies."""

import importlib
import io
import pickle
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import cloudpickle

from bentobelt.errors import brief
from bentobelt.runtime.runnable import Runnable

Parts = Sequence[Any]  # buffers of bytes: a pickle, and then the memory that it refers to


def dumps(value: Any) -> Parts:
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    _Pickler(file, protocol=5, buffer_callback=buffers.append).dump(value)
    return [file.getbuffer(), *(each.raw() for each in buffers)]


def loads(parts: Parts) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException):
            return _reduce_error(value)
        if isinstance(value, type) and issubclass(value, Runnable) and _is_importable(value):
            return _runnable, (value.__module__, value.__qualname__)
        if type(value) is getattr(sys.modules.get("torch"), "Tensor", None) and _is_dense(value):
            return _reduce_tensor(value)
        if isinstance(value, getattr(sys.modules.get("PIL.ImageFile"), "ImageFile", ())) and _is_undecoded(value):
            return _reduce_image(value)
        return super().reducer_override(value)


def _is_importable(runnable: type) -> bool:
    """Any other is pickled with its code."""
    has_file = hasattr(sys.modules.get(runnable.__module__), "__file__")
    return has_file and runnable.__module__ != "__main__" and "<locals>" not in runnable.__qualname__


def _runnable(module: str, name: str) -> type:
    """In its module, the name of a decorated class stands for the service."""
    importlib.import_module(module)
    return [each for each in _subclasses(Runnable) if (each.__module__, each.__qualname__) == (module, name)][-1]


def _subclasses(parent: Any) -> Iterator[type]:
    yield parent
    for child in parent.__subclasses__():
        yield from _subclasses(child)


def _is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout is sys.modules["torch"].strided
    return is_strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta) and tensor.numel() > 0


def _reduce_tensor(tensor: Any) -> tuple[Any, ...]:
    """torch's own way would copy the whole storage, even for a slice of it."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    memory = pickle.PickleBuffer(flat.view(sys.modules["torch"].uint8).numpy())
    return _tensor, (memory, tensor.dtype, tuple(tensor.shape))


def _tensor(memory: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=dtype).view(shape)


def _is_undecoded(image: Any) -> bool:
    """As an upload is. It is then decoded by the worker, and not on the server's event loop."""
    is_as_opened = image.tile and not image.decoderconfig and image.tell() == 0
    return bool(is_as_opened) and not getattr(image.fp, "closed", True)


def _reduce_image(image: Any) -> tuple[Any, ...]:
    image.fp.seek(0)
    return _image, (image.fp.read(), image.format)


def _image(data: bytes, kind: str) -> Any:
    import PIL.Image

    return PIL.Image.open(io.BytesIO(data), formats=["JPEG" if kind == "MPO" else kind])


def _reduce_error(error: BaseException) -> tuple[Any, ...]:
    """It keeps its type and its message if it can. Its traceback becomes a note."""
    note = "In the worker process:\n" + "".join(traceback.format_exception(error)) if error.__traceback__ else None
    for candidate in (error, _Unconstructed(error)):
        with suppress(Exception):
            pickled = cloudpickle.dumps(candidate)
            if str(pickle.loads(pickled)) == str(error):
                return _error, (pickled, note)
    return _error, (pickle.dumps(RuntimeError(f"{type(error).__name__}: {brief(error)}")), note)


class _Unconstructed:
    """For an exception whose `__init__` does not take its `args`, as pickle expects it to."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_error, (type(self._error), self._error.args), vars(self._error)


def _new_error(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *args)


def _error(pickled: bytes, note: str | None) -> BaseException:
    error: BaseException = pickle.loads(pickled)
    if note:
        error.add_note(note)
    return error
