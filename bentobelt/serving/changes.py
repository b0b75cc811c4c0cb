"""The changes that the admin can make to any Runnable, and their record for a worker that is started again."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bentobelt import server_state
from bentobelt.errors import InvalidRequest, UnknownModel
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.spec import ModelFiles

logger = logging.getLogger(__name__)

Fields = dict[str, Any]


@dataclass(frozen=True)
class Changed:
    """How a model now stands. Its earlier versions play no part in loading it again."""

    name: str
    runnable: str
    version: int
    files: Mapping[str, ModelFiles]
    settings: Mapping[str, Any]
    is_removed: bool


class Changes:
    """What can be done to any Runnable. Each method takes a request's fields, and returns the name that it changed."""

    def __init__(self, group: RunnerGroup) -> None:
        self.group = group
        self._as_configured = {served: self._state_of(served) for served in group.served_models}

    def add(self, fields: Fields) -> str:
        raise InvalidRequest("this service cannot add a model, since it has no openai_app to serve one through")

    def replace(self, fields: Fields) -> str:
        """Build it anew, from whatever its files now hold."""
        served = self.model_named(fields)
        self.group.registry.install(served, served.spec)
        return served.name

    def remove(self, fields: Fields) -> str:
        served = self.model_named(fields)
        self.group.registry.remove(served)
        return served.name

    def load(self, fields: Fields) -> str:
        served = self.model_named(fields)
        self.group.registry.load(served)
        return served.name

    def unload(self, fields: Fields) -> str:
        served = self.model_named(fields)
        self.group.registry.unload(served)
        return served.name

    def model_named(self, fields: Fields) -> ServedModel:
        """The one that the only field, `name`, names."""
        served_models = {served.name: served for served in self.group.served_models}
        name = fields.get("name")
        if not isinstance(name, str):
            raise InvalidRequest("name: it is needed, as text", "name")
        parents = {adapter: served.name for served in served_models.values() for adapter in served.adapter_names}
        if name in parents:
            raise InvalidRequest(f"{name} is an adapter of {parents[name]}, and this takes a model", "name")
        if name not in served_models:
            known = ", ".join([*served_models, *parents]) or "none"
            raise UnknownModel(f"there is no model {name!r} here, only {known}", "name")
        if others := fields.keys() - {"name"}:
            raise InvalidRequest(f"{min(others)}: this change to {name} takes only its name", min(others))
        return served_models[name]

    def save(self, service: str) -> None:
        states = {served: self._state_of(served) for served in self.group.all_models}
        changed = [each for served, each in states.items() if each != self._as_configured.get(served)]
        server_state.write(f"changes of {service}", changed)

    def restore(self, service: str) -> None:
        """Before the group starts."""
        configured = {(served.name, served.spec.runnable.__qualname__): served for served in self.group.all_models}
        changed: Changed
        for changed in server_state.read(f"changes of {service}") or ():
            served = configured.get((changed.name, changed.runnable)) or self._add_again(changed)
            if served is None:  # the service's code has been edited since
                continue
            served.is_removed = changed.is_removed
            served.spec = replace(
                served.spec,
                init={**served.spec.init, **changed.files},
                changed_settings=changed.settings,
                version=changed.version,
                is_reload=True,
            )
            state = "removed" if changed.is_removed else f"at version {changed.version}"
            logger.info("This worker takes over the admin's changes: %r stays %s", changed.name, state)

    def _add_again(self, changed: Changed) -> ServedModel | None:
        return None

    @staticmethod
    def _state_of(served: ServedModel) -> Changed:
        spec = served.spec
        files = {name: each._afresh() for name, each in spec.model_files.items()}
        return Changed(
            served.name, spec.runnable.__qualname__, spec.version, files, spec.changed_settings, served.is_removed
        )
