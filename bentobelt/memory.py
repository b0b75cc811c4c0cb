"""The memory that a model needs. The loader works it out, and the ledger shares a device by it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from bentobelt.machine import in_words

CACHE_SHARES = {"cpu": 0.5, "cuda": 0.9}  # of the memory that nothing else needs, what KV caches may take


@dataclass(frozen=True)
class Need:
    """The bytes of one replica. They differ for a model that has a cache, which it sizes by its memory budget."""

    least: int
    enough: int  # others are unloaded to give it this
    most: int
    by_dtype: Mapping[str, int] = field(default_factory=dict)  # `least` at smaller dtypes, the most exact first

    @classmethod
    def exactly(cls, size: int) -> "Need":
        return cls(size, size, size)

    def plus(self, size: int) -> "Need":
        by_dtype = {dtype: least + size for dtype, least in self.by_dtype.items()}
        return Need(self.least + size, self.enough + size, self.most + size, by_dtype)

    def advice(self, room: int, replicas: int = 1, otherwise: str | None = None) -> str:
        """For a model that does not fit in `room`."""
        for dtype, least in self.by_dtype.items():
            if least * replicas <= room:
                return f"with --dtype {dtype} it would need {in_words(least * replicas)}"
        return otherwise or "take a smaller model"
