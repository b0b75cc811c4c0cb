"""Who holds how much of one device's memory, and how much the next model may have. It only counts."""

from collections.abc import Hashable, Mapping, Sequence

from bentobelt.machine import in_words
from bentobelt.memory import CACHE_SHARES, Need


class Ledger:
    """One thread writes to it."""

    def __init__(self, device: str, total: int) -> None:
        self.device = device
        self.total = total
        self._held: dict[Hashable, int] = {}

    @property
    def free(self) -> int:
        return self.total - sum(list(self._held.values()))

    def holds(self, holder: Hashable) -> bool:
        return holder in self._held

    def held_by(self, holder: Hashable) -> int:
        return self._held.get(holder, 0)

    def hold(self, holder: Hashable, size: int) -> None:
        self._held[holder] = size

    def release(self, holder: Hashable) -> None:
        self._held.pop(holder, None)

    def memory_budget(
        self, own: Sequence[Need], due: Sequence[Sequence[Need]], possible: Sequence[Sequence[Need]]
    ) -> int:
        """For each of a model's replicas here. Room is left for the models that are `due` to be loaded after it.

        It is also left for as many of the `possible` ones as fit, the largest first.
        """
        sharing = [*own, *(need for model in due for need in model)]
        for model in sorted(possible, key=enough_for, reverse=True):
            if enough_for([*sharing, *model]) <= self.free:
                sharing += model
        need = own[0]
        growing = max(1, sum(each.most > each.least for each in sharing))
        spare = self.free - enough_for(sharing)
        if spare >= 0:
            share = CACHE_SHARES[self.device.partition(":")[0]]
            return min(need.most, need.enough + int(share * spare) // growing)
        over_least = self.free - sum(each.least for each in sharing)
        wanted = max(1, sum(each.enough - each.least for each in sharing))
        return min(need.enough, need.least + max(0, over_least) * (need.enough - need.least) // wanted)

    def objection(self, replicas: Sequence[Need], staying: Mapping[str, int]) -> str | None:
        """Why a model's replicas cannot fit beside the models, by name, that are never unloaded for them."""
        room = self.total - sum(staying.values())
        needed = sum(need.least for need in replicas)
        if needed <= max(0, room):
            return None
        copies = f" for {len(replicas)} replicas" if len(replicas) > 1 else ""
        problem = f"it needs {in_words(needed)}{copies}, and {self.device} has {in_words(self.total)} for models"
        if others := [f"{name} takes {in_words(size)}" for name, size in staying.items() if size]:
            problem += f", of which {' and '.join(others)}"
        otherwise = "with on_demand they would take turns" if others and needed <= self.total else None
        return f"{problem}: {replicas[0].advice(room, len(replicas), otherwise)}"


def enough_for(needs: Sequence[Need]) -> int:
    return sum(need.enough for need in needs)
