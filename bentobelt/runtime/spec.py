"""What a Runner was asked to run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bentobelt.runtime.declaration import Method
from bentobelt.settings import Settings

Balance = Literal["round_robin", "least_loaded"]


@dataclass(frozen=True)
class RunnerSpec:
    """None leaves a choice to the group."""

    runnable: type[Any]  # a Runnable, unless its instances are adopted
    name: str
    init: Mapping[str, Any]
    methods: Mapping[str, Method]  # as declared, before any setting changes their concurrency
    replicas: int | None
    balance: Balance | None
    settings: Settings | None
    thread_safe: bool = False
    # The instances of a BentoML service's own class, which are made as BentoML makes them. They choose their own
    # devices, and their async methods run on the server's loop.
    adopted: Sequence[Any] | None = None
