"""A file's metadata, checked as it is read."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

Item = TypeVar("Item")


class Metadata:
    """The keys under one prefix. One with no default must be there."""

    def __init__(self, values: Mapping[str, Any], prefix: str) -> None:
        self.prefix = f"{prefix}."
        self._values = values
        self._read: set[str] = set()

    def has(self, key: str) -> bool:
        return self.prefix + key in self._values

    def has_list(self, key: str) -> bool:
        return isinstance(self._values.get(self.prefix + key), list)

    def whole(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._get(key, default)
        if not isinstance(value, int) or (self.has(key) and value < least):
            raise self.refusal(key)
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Not negative. A 0 stands for the default, if there is one."""
        value = self._get(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.refusal(key)
        if value:
            return float(value)
        if default is None:
            raise self.refusal(key)
        return default

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.whole(key, default, least=0))

    def text(self, key: str, default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str):
            raise self.refusal(key)
        return value

    def items(self, key: str, kind: type[Item], length: int | None = None) -> list[Item]:
        values = self._get(key, None)
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise ValueError(f"its {self.prefix}{key} is no list of {kind.__name__}")
        if length is not None and len(values) != length:
            raise ValueError(f"its {self.prefix}{key} has {len(values)} items, not {length}")
        return values

    def ignore(self, *keys: str) -> None:
        self._read.update(keys)

    def ignore_under(self, group: str) -> None:
        start = f"{self.prefix}{group}."
        self.ignore(*(name.removeprefix(self.prefix) for name in self._values if name.startswith(start)))

    def check_all_read(self) -> None:
        """A key that we do not know might change the answer, unless it is 0 or empty."""
        for name, value in self._values.items():
            key = name.removeprefix(self.prefix)
            if name.startswith(self.prefix) and key not in self._read and value:
                raise self.refusal(key)

    def refusal(self, key: str) -> ValueError:
        name = self.prefix + key
        return ValueError(f"its {name!r:.80} is {self._values.get(name)!r:.60}, which is not supported")

    def _get(self, key: str, default: Any) -> Any:
        self._read.add(key)
        value = self._values.get(self.prefix + key, default)
        if value is None:
            raise ValueError(f"its metadata lacks {self.prefix}{key}")
        return value
