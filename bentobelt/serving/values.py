"""Values on a native route that BentoML would answer with a 500."""

import copy
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from bentobelt.errors import InvalidRequest, brief


def unreadable_input(error: Exception) -> InvalidRequest:
    """For what BentoML's decoders of forms, images, tensors and frames raise."""
    if isinstance(error, getattr(sys.modules.get("PIL"), "UnidentifiedImageError", ())):
        return InvalidRequest("an upload is not an image of the type that it claims")
    return InvalidRequest(f"the input cannot be read: {type(error).__name__}: {brief(error)}")


def damaged_upload(arguments: Iterable[Any]) -> InvalidRequest | None:
    """Pillow reads only a header at first. So an image that is cut short fails later, inside the method."""
    for image in _images(arguments):
        try:
            image.load()
        except (OSError, SyntaxError) as error:
            return InvalidRequest(f"an uploaded image is damaged: {brief(error)}")
    return None


def sendable(value: Any) -> Any:
    """BentoML sends a tensor by way of NumPy, which has no bfloat16 or float8, and takes none that has a gradient."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        is_foreign = value.is_floating_point() and value.dtype not in (torch.float16, torch.float32, torch.float64)
        if is_foreign:
            return value.detach().float()
        return value.detach() if value.requires_grad else value
    changes = {key: new for key, old in _members(value) if (new := sendable(old)) is not old}
    if not changes:
        return value
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [changes.get(index, each) for index, each in enumerate(value)])
    changed = copy.copy(value)
    for key, new in changes.items():
        if isinstance(value, list | dict):
            changed[key] = new
        else:
            object.__setattr__(changed, key, new)
    return changed


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, list) and set(map(type, value)) <= {int, float, str}:
        return ()  # which is quick even for a million floats
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, BaseModel):
        return vars(value).items()
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def _images(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
            yield value
        else:
            yield from _images(member for _, member in _members(value))
