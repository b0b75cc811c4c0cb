"""The changes that the admin can make to any Runnable, and their record for a worker that is started again."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from bentobelt import server_state
from bentobelt.errors import InvalidRequest, UnknownModel
from bentobelt.runtime.entry import Entry
from bentobelt.runtime.group import RunnerGroup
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
        self._as_configured = {entry: self._standing(entry) for entry in group.entries}

    def add(self, fields: Fields) -> str:
        raise InvalidRequest("this service cannot add a model, since it has no openai_app to serve one through")

    def replace(self, fields: Fields) -> str:
        """Build it anew, from whatever its files now hold."""
        entry = self.entry(fields)
        self.group.registry.install(entry, entry.spec)
        return entry.name

    def remove(self, fields: Fields) -> str:
        entry = self.entry(fields)
        self.group.registry.remove(entry)
        return entry.name

    def load(self, fields: Fields) -> str:
        entry = self.entry(fields)
        self.group.registry.load(entry)
        return entry.name

    def unload(self, fields: Fields) -> str:
        entry = self.entry(fields)
        self.group.registry.unload(entry)
        return entry.name

    def entry(self, fields: Fields) -> Entry:
        """The one that the only field, `name`, names."""
        entries = {entry.name: entry for entry in self.group.entries}
        name = fields.get("name")
        if not isinstance(name, str):
            raise InvalidRequest("name: it is needed, as text", "name")
        parents = {adapter: entry.name for entry in entries.values() for adapter in entry.adapter_names}
        if name in parents:
            raise InvalidRequest(f"{name} is an adapter of {parents[name]}, and this takes a model", "name")
        if name not in entries:
            known = ", ".join([*entries, *parents]) or "none"
            raise UnknownModel(f"there is no model {name!r} here, only {known}", "name")
        if others := fields.keys() - {"name"}:
            raise InvalidRequest(f"{min(others)}: this change to {name} takes only its name", min(others))
        return entries[name]

    def save(self, service: str) -> None:
        standings = {entry: self._standing(entry) for entry in self.group.all_entries}
        changed = [each for entry, each in standings.items() if each != self._as_configured.get(entry)]
        server_state.write(f"changes of {service}", changed)

    def restore(self, service: str) -> None:
        """Before the group starts."""
        changed: Changed
        for changed in server_state.read(f"changes of {service}") or ():
            entries = {(entry.name, entry.spec.runnable.__qualname__): entry for entry in self.group.all_entries}
            entry = entries.get((changed.name, changed.runnable)) or self._add_again(changed)
            if entry is None:  # the service's code has been edited since
                continue
            entry.is_removed = changed.is_removed
            entry.spec = replace(
                entry.spec,
                init={**entry.spec.init, **changed.files},
                changed_settings=changed.settings,
                version=changed.version,
                is_reload=True,
            )
            standing = "removed" if changed.is_removed else f"at version {changed.version}"
            logger.info("This worker takes over the admin's changes: %r stays %s", changed.name, standing)

    def _add_again(self, changed: Changed) -> Entry | None:
        return None

    @staticmethod
    def _standing(entry: Entry) -> Changed:
        spec = entry.spec
        files = {name: each._afresh() for name, each in spec.model_files.items()}
        return Changed(
            entry.name, spec.runnable.__qualname__, spec.version, files, spec.changed_settings, entry.is_removed
        )
