"""The replicas of one runner, and the choice of one for each call."""

import itertools
from collections.abc import Iterable, Mapping

from bentobelt.errors import Unavailable
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.device import DeviceThread
from bentobelt.runtime.replica import Replica
from bentobelt.runtime.spec import Balance, RunnerSpec
from bentobelt.settings import Settings


class ReplicaPool:
    """It has replicas only between `start` and `close`."""

    def __init__(self, spec: RunnerSpec) -> None:
        self.spec = spec
        self.replicas: list[Replica] = []
        self._balance: Balance | None = None
        self._turns = itertools.count()

    def start(
        self,
        threads: Iterable[DeviceThread],
        methods: Mapping[str, Method],
        settings: Settings,
        balance: Balance | None,
    ) -> None:
        """Build a replica on each thread. If one fails, those before it are left for `close`."""
        self._balance = balance
        self.replicas = []
        for index, thread in enumerate(threads):
            self.replicas.append(Replica(self.spec, index, methods, thread, settings))
        if not self.spec.adopted:
            self.spec.runnable._reconcile_replicas([replica.instance for replica in self.replicas])

    def close(self) -> None:
        closing = self.replicas
        self.replicas = []
        for replica in closing:
            replica.close()

    def pick(self) -> Replica:
        """From any thread. Replicas with equal loads take turns."""
        replicas = self.replicas
        healthy = [replica for replica in replicas if not replica.trouble]
        if not healthy:
            trouble = replicas[0].trouble if replicas else "it is not running"
            raise Unavailable(f"{self.spec.name} is unavailable: {trouble}")
        if len(healthy) == 1:
            return healthy[0]
        turn = next(self._turns) % len(healthy)
        if self._balance == "round_robin":
            return healthy[turn]
        return min(healthy[turn:] + healthy[:turn], key=lambda replica: replica.load)

    @property
    def ready(self) -> bool:
        """A replica takes calls."""
        return any(not replica.trouble for replica in self.replicas)

    @property
    def whole(self) -> bool:
        """No replica is dead or stuck."""
        return not any(replica.trouble for replica in self.replicas)
