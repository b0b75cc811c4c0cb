"""The replicas of one version of a model, and the choice of one for each call."""

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import ExitStack
from typing import Any

from bentobelt.errors import Unavailable
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.replicas.replica import Replica
from bentobelt.runtime.spec import Balance


class ReplicaPool:
    def __init__(self, name: str, balance: Balance | None) -> None:
        self.name = name
        self.balance = balance
        self.source: Mapping[str, str | None] = {}  # the checkpoint that it was loaded from
        self.replicas: list[Replica] = []
        self.threads: list[DeviceThread] = []  # one for each replica. They end with it
        self.leases: Counter[Hashable] = Counter()  # by request. Its served model writes to this
        self.loaded_at = 0.0
        self.load_seconds = 0.0
        self._turns = itertools.count()

    def wait_until_quiet(self, seconds: float) -> None:
        """For work whose caller has left."""
        for replica in self.replicas:
            replica.wait_until_quiet(seconds)

    def close(self) -> None:
        """Whatever one replica raises, the others are closed and the threads are stopped."""
        with ExitStack() as closing:
            while self.threads:
                closing.callback(self.threads.pop().stop)
            for replica in reversed(self.replicas):
                closing.callback(replica.close)
            self.replicas = []

    def pick(self) -> Replica:
        """From any thread. Replicas with equal loads take turns."""
        replicas = self.replicas
        healthy = [replica for replica in replicas if not replica.trouble]
        if not healthy:
            trouble = replicas[0].trouble if replicas else "it is not running"
            raise Unavailable(f"{self.name} is unavailable: {trouble}")
        if len(healthy) == 1:
            return healthy[0]
        turn = next(self._turns) % len(healthy)
        if self.balance == "round_robin":
            return healthy[turn]
        return min(healthy[turn:] + healthy[:turn], key=lambda replica: replica.load)

    @property
    def instance(self) -> Any:
        """Any replica's, for what each has alike."""
        instance = next((replica.instance for replica in self.replicas), None)
        if instance is None:
            raise Unavailable(f"{self.name} is unavailable: it is not running")
        return instance

    @property
    def ready(self) -> bool:
        """A replica takes calls."""
        return any(replica.is_ready for replica in self.replicas)

    @property
    def whole(self) -> bool:
        """No replica is dead or stuck."""
        return not any(replica.trouble for replica in self.replicas)
