"""What a Runner was asked to run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self, runtime_checkable

from bentobelt.errors import StartupError
from bentobelt.runtime.calls.threads import SharedThreads
from bentobelt.runtime.declaration import Method
from bentobelt.settings import Settings

Balance = Literal["round_robin", "least_loaded"]


@runtime_checkable
class OwnSettings(Protocol):
    @property
    def own_settings(self) -> Mapping[str, Any]: ...


@runtime_checkable
class ModelFiles(Protocol):
    """An argument that is a `bentobelt.Model`."""

    def _afresh(self, follows_links: bool = False) -> Self: ...

    def _expected_bytes(self, device_type: str) -> int: ...

    def _fetch_weights(self) -> None: ...

    def _source(self, with_digest: bool) -> Mapping[str, str | None]: ...

    def _watch(self) -> Callable[[], None]: ...


@dataclass(frozen=True)
class RunnerSpec:
    """None leaves a choice to the group."""

    runnable: type[Any]  # a Runnable, unless its instances are adopted
    name: str
    init: Mapping[str, Any]
    methods: Mapping[str, Method]  # as declared, before any setting changes their concurrency
    replicas: int | None = None
    balance: Balance | None = None
    settings: Settings | None = None
    thread_safe: bool = False
    # The instances of a BentoML service's own class, which are made as BentoML makes them. They choose their own
    # devices, and their async methods run on the server's loop.
    adopted: Sequence[Any] | None = None
    shared_threads: SharedThreads | None = None  # on which the plain methods of an adopted instance run
    in_processes: bool = False  # each replica is a worker process, which makes its own instance
    is_in_worker: bool = False  # so its calls have waited, and are timed, in the server's process
    memory: int | None = None  # the bytes of one replica
    changed_settings: Mapping[str, Any] = field(default_factory=dict)  # while it was served
    version: int = 1
    is_reload: bool = False  # it has been served as it is, so a part that has since been damaged fails alone

    @property
    def model_files(self) -> dict[str, ModelFiles]:
        return {name: value for name, value in self.init.items() if isinstance(value, ModelFiles)}

    def afresh(self) -> "RunnerSpec":
        """With nothing remembered of its files, which may have changed. Only a new version follows a link anew."""
        files = {name: each._afresh(follows_links=not self.is_reload) for name, each in self.model_files.items()}
        return replace(self, init={**self.init, **files})

    def settings_within(self, groups: Settings) -> Settings:
        """An argument such as a Model can bring settings of its own."""
        settings = self.settings or groups
        for argument in self.init.values():
            if isinstance(argument, OwnSettings):
                settings = settings.model_copy(update=argument.own_settings)
        return settings.model_copy(update=self.changed_settings) if self.changed_settings else settings

    def methods_under(self, settings: Settings) -> dict[str, Method]:
        """With the concurrency that the settings give them."""
        configured = dict(self.methods)
        for name, method in self.methods.items():
            counts = [settings.concurrency[each] for each in self.setting_names(name) if each in settings.concurrency]
            if not counts:
                continue
            if method.self_scheduled:
                raise StartupError(f"setting concurrency: {name} schedules its own calls, so set max_running instead")
            configured[name] = replace(method, concurrency=counts[0])
        return configured

    def setting_names(self, method_name: str) -> list[str]:
        """What the concurrency setting may call a method, the narrowest name first."""
        return [f"{self.name}.{method_name}", f"{self.runnable.__name__}.{method_name}", method_name]
