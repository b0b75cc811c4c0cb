"""Which models make room for another, and when. It takes plain data, and changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

IDLE_SECONDS = 1  # a shorter pause may be a client's, between two requests
TURN_PER_LOAD = 4  # a busy model stays this many times as long as it took to load, so most time goes to answers
MIN_TURN_SECONDS = 5
MAX_TURN_SECONDS = 60  # a first start can take minutes


@dataclass(frozen=True)
class Tenant:
    """A loaded model that may be unloaded."""

    name: str
    held: Mapping[str, int]  # by device
    is_busy: bool
    leaves_at: float  # from then on, it takes no new calls if its room is needed


def leaves_at(loaded_at: float, load_seconds: float, idle_since: float | None) -> float:
    turn_seconds = min(MAX_TURN_SECONDS, max(MIN_TURN_SECONDS, TURN_PER_LOAD * load_seconds))
    if idle_since is None:
        return loaded_at + turn_seconds
    return min(loaded_at + turn_seconds, idle_since + IDLE_SECONDS)


def choose(tenants: Sequence[Tenant], lacking: Mapping[str, int]) -> list[Tenant]:
    """Those that free what each device is `lacking`: the idle before the busy, and none that is not needed."""

    def suffice(chosen: Sequence[Tenant]) -> bool:
        return all(sum(each.held.get(device, 0) for each in chosen) >= size for device, size in lacking.items())

    chosen = sorted(tenants, key=lambda tenant: (tenant.is_busy, tenant.leaves_at))
    for tenant in reversed(list(chosen)):
        others = [each for each in chosen if each is not tenant]
        if suffice(others):
            chosen = others
    return chosen
