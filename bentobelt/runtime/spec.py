"""What a Runner was asked to run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from bentobelt.runtime.runnable import Method, Runnable
from bentobelt.settings import Settings

Balance = Literal["round_robin", "least_loaded"]


@dataclass(frozen=True)
class RunnerSpec:
    """None leaves a choice to the group."""

    runnable: type[Runnable]
    name: str
    init: Mapping[str, Any]
    methods: Mapping[str, Method]  # as declared, before any setting changes their concurrency
    replicas: int | None
    balance: Balance | None
    settings: Settings | None
