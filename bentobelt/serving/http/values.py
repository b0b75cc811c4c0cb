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
    if _is_instance(error, "PIL", "UnidentifiedImageError"):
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
    if _is_instance(value, "torch", "Tensor"):
        return _sendable_tensor(value)
    changes = {}
    for key, member in _members(value):
        converted = sendable(member)
        if converted is not member:
            changes[key] = converted
    return _copy_with(value, changes) if changes else value


def _sendable_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        return tensor.detach().float()
    return tensor.detach() if tensor.requires_grad else tensor


def _copy_with(value: Any, changes: dict[Any, Any]) -> Any:
    """`changes` has keys as `_members` gives them."""
    if isinstance(value, tuple):
        members = [changes.get(index, member) for index, member in enumerate(value)]
        return tuple.__new__(type(value), members)  # a named tuple's own constructor takes no list
    changed = copy.copy(value)
    for key, member in changes.items():
        if isinstance(value, list | dict):
            changed[key] = member
        else:
            object.__setattr__(changed, key, member)  # it may be frozen
    return changed


def _is_instance(value: Any, module: str, class_name: str) -> bool:
    """With no import: if the module is not loaded, nothing is of its classes."""
    kind = getattr(sys.modules.get(module), class_name, None)
    return kind is not None and isinstance(value, kind)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Each member of a container, with its index, key or attribute's name."""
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
        if _is_instance(value, "PIL.Image", "Image"):
            yield value
        else:
            yield from _images(member for _, member in _members(value))
