"""What a checkpoint's config says of its quantization."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scheme:
    label: str


def read_scheme(read_json: Callable[[str], Any]) -> Scheme | None:
    """None for floats, or for a method that we do not read."""
    return None
