"""Where a group's replicas live: the devices, with their ledgers, and the cores and threads of each placement."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from bentobelt import machine
from bentobelt.errors import StartupError
from bentobelt.runtime.calls.loops import ServerLoop
from bentobelt.runtime.calls.pacing import Pacing
from bentobelt.runtime.registry.ledger import Ledger
from bentobelt.runtime.replicas.device import DeviceThread
from bentobelt.runtime.spec import RunnerSpec
from bentobelt.serving.bentoml.device_lock import DeviceLock
from bentobelt.settings import Settings


class Placement(NamedTuple):
    """Replica i of every model has the same one. They share its device lock, so each has all of its cores."""

    device: str | None  # None if the model chooses its own
    replica: int


class Placements:
    """`replicas` holds where neither the settings nor a runner's spec say."""

    def __init__(
        self, specs: Sequence[RunnerSpec], settings: Settings, replicas: int | None, server: ServerLoop | None
    ) -> None:
        self.ledgers: dict[str, Ledger] = {}  # by device
        self.device_locks: dict[Placement, DeviceLock] = defaultdict(DeviceLock)
        self._settings = settings
        self._default_replicas = replicas
        self._server = server
        self._pacings: dict[Placement, Pacing] = defaultdict(lambda: Pacing(settings.target_gap_ms / 1000))
        most_replicas = max((len(self.of(spec)) for spec in specs), default=1)
        self._cores_each = max(1, (settings.threads or machine.cores()) // most_replicas)

    def of(self, spec: RunnerSpec) -> list[Placement]:
        """By default one on each GPU, or else one on the CPU."""
        if spec.adopted is not None:
            return [Placement(None, index) for index in range(len(spec.adopted))]
        gpus = self._count_gpus()
        count = self._settings.replicas or spec.replicas or self._default_replicas
        if gpus and "nvidia.com/gpu" in spec.runnable.SUPPORTED_RESOURCES:
            return [Placement(f"cuda:{index % gpus}", index) for index in range(count or gpus)]
        return [Placement("cpu", index) for index in range(count or 1)]

    def ledger(self, device: str) -> Ledger:
        """It has what is free before the device's first model, or the setting `max_memory` if that is less."""
        if device not in self.ledgers:
            free = machine.free_on(device)
            self.ledgers[device] = Ledger(device, min(free, self._settings.max_memory or free))
        return self.ledgers[device]

    def new_thread(self, placement: Placement) -> DeviceThread:
        """A model is built on it while the others there go on. Its caller must stop it."""
        device = None
        if placement.device:
            import torch

            device = torch.device(placement.device)
        return DeviceThread(device, self._cores_each, self._pacings[placement], self._server)

    def _count_gpus(self) -> int:
        import torch  # here, so that the supervisor of `bentoml serve` does without it

        if self._settings.device == "cpu":
            return 0
        gpus = torch.cuda.device_count()
        if self._settings.device == "cuda" and not gpus:
            raise StartupError("setting device: cuda was asked for, but torch finds no GPU")
        return gpus
