"""Adding and replacing models and adapters by their locations, for the admin's routes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import model_validator

from bentobelt.api.directory import Directory, Served, Serves
from bentobelt.checkpoints.model import Model, as_given, checkpoint_of
from bentobelt.errors import InvalidRequest
from bentobelt.generation.catalog import adapters_of, find_entry, on_its_own
from bentobelt.generation.engine_runnable import EngineRunnable, model_for, names_its_model
from bentobelt.generation.validation import Fields as StrictFields
from bentobelt.generation.validation import parse
from bentobelt.runtime.registry.group import RunnerGroup
from bentobelt.runtime.registry.served_model import ServedModel
from bentobelt.runtime.runnable import Runnable
from bentobelt.runtime.runner import Runner, served_model_of
from bentobelt.serving.changes import Changed, Changes, Fields
from bentobelt.settings import ExtraModel, Location, ModelName

ADAPTER_SHARE = 1.1  # of its weights' size in float32, which a device holds at most

Runnables = Mapping[str, type[Runnable] | Callable[[Model], type[Runnable]]]  # by task


class ModelFields(ExtraModel):
    model: Location
    name: ModelName | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_trust(cls, fields: Any) -> Any:
        if fields.get("trust_remote_code") not in (None, False):
            raise ValueError("trust_remote_code can be turned on only in the settings")
        return fields


class AdapterFields(StrictFields):
    name: ModelName
    model: Location  # the adapter's folder or hub id
    parent: ModelName


class ModelChanges(Changes):
    """`runnables` are by task. `has_route` tells whether a runner could be reached if it were added."""

    def __init__(self, directory: Directory, runnables: Runnables, has_route: Serves, group: RunnerGroup) -> None:
        super().__init__(group)
        self._directory = directory
        self._has_route = has_route
        models = [(_model_of(served_model_of(runner)), runner.runnable) for runner in directory.runners]
        self._runnables: Runnables = {**{model.task: runnable for model, runnable in models if model}, **runnables}

    def add(self, fields: Fields) -> str:
        if "parent" in fields:
            adapter = parse(AdapterFields, fields)
            self._check_unused(adapter.name)
            return self._set_adapter(self.model_named({"name": adapter.parent}), adapter.name, adapter.model)
        model = on_its_own(_untrusted(find_entry(parse(ModelFields, fields))))
        self._check_unused(model.name, *model.own_settings["adapters"])
        if model.task not in self._runnables:
            raise InvalidRequest(f"this service has no Runnable for {model.task}: give openai_app one in `runnables`")
        runner = self._removed_runner(model) or self._new_runner(model)
        served = served_model_of(runner)
        self.group.registry.install(served, replace(served.spec, init={"model": model}, changed_settings={}))
        if runner not in self._directory.runners:
            self._directory.runners.append(runner)
        return model.name

    def replace(self, fields: Fields) -> str:
        if adapter := self._adapter(fields):
            served = served_model_of(adapter.runner)
            before = {"model": served.settings.adapters[adapter.name], "parent": served.name}
            given = parse(AdapterFields, before | fields)
            if given.parent != served.name:
                raise InvalidRequest(f"parent: {adapter.name} adapts {served.name}: remove it first", "parent")
            return self._set_adapter(served, adapter.name, given.model)
        if fields.keys() <= {"name"}:
            return super().replace(fields)
        served = self.model_named({"name": fields.get("name")})
        model = self._next_version(served, fields)
        self._check_unused(*(model.own_settings.get("adapters", {}).keys() - set(served.adapter_names)))
        spec = replace(served.spec, init={**served.spec.init, "model": model}, changed_settings={}, memory=None)
        self.group.registry.install(served, spec)
        return served.name

    def remove(self, fields: Fields) -> str:
        adapter = self._adapter(fields)
        if adapter is None:
            return super().remove(fields)
        served = self.model_named(fields | {"name": adapter.runner.name})
        others = {name: location for name, location in served.settings.adapters.items() if name != adapter.name}
        self.group.registry.amend(
            served, {"adapters": others}, lambda model: model._set_adapter(adapter.name, None, {}), 0
        )
        return adapter.name

    def _add_again(self, changed: Changed) -> ServedModel | None:
        model = changed.files.get("model")
        if changed.is_removed or not isinstance(model, Model) or model.task not in self._runnables:
            return None
        runner = self._new_runner(model)
        self.group.all_models.append(served_model_of(runner))
        self._directory.runners.append(runner)
        return served_model_of(runner)

    def _adapter(self, fields: Fields) -> Served | None:
        found = self._directory.find(str(fields.get("name")))
        return found if found and found.adapter else None

    def _set_adapter(self, served: ServedModel, name: str, location: str) -> str:
        if not (served.spec.runnable._takes_adapters and names_its_model(served.spec)):
            raise InvalidRequest(f"parent: {served.name} is no language model that was given its `model`", "parent")
        settings = served.settings
        [files] = adapters_of(model_for(served.spec.init.get("model"), settings), {name: location})
        weights = files.read()
        source = files.source()
        size = sum(update.a.nbytes + update.b.nbytes for update in weights.updates.values())
        adapters = {**settings.adapters, name: location}
        self.group.registry.amend(
            served,
            {"adapters": adapters},
            lambda model: model._set_adapter(name, weights, source),
            int(ADAPTER_SHARE * size),
        )
        return name

    def _next_version(self, served: ServedModel, fields: Fields) -> Model:
        """It keeps the settings that are not given anew, but trusts no code that the old version did not have."""
        old = _model_of(served)
        if old is None and issubclass(served.spec.runnable, EngineRunnable) and names_its_model(served.spec):
            old = model_for(served.spec.init.get("model"), served.settings)
        if old is None:
            raise InvalidRequest(f"{served.name} has no Model, so it can only be built anew: give only its name")
        source = checkpoint_of(old)
        same_files = {"model": as_given(old), "revision": source.revision}
        given = parse(ModelFields, fields if "model" in fields else same_files | fields)
        new = find_entry(given if "model" in fields else given.model_copy(update={"task": given.task or old.task}))
        if new.task != old.task:
            raise InvalidRequest(f"{served.name} is for {old.task}, and {given.model} for {new.task}: add it instead")
        if (
            not isinstance(self._runnables.get(new.task, Runnable), type)
            and self._runnable_for(new) is not served.spec.runnable
        ):
            raise InvalidRequest(f"{given.model} needs another kind of runner than {served.name} has: add it instead")
        new = replace(new, own_settings={**old.own_settings, **served.spec.changed_settings, **new.own_settings})
        is_same_checkpoint = (as_given(new), checkpoint_of(new).revision) == (as_given(old), source.revision)
        return new if is_same_checkpoint else _untrusted(new)

    def _runnable_for(self, model: Model) -> type[Runnable]:
        named = self._runnables[model.task]
        return named if isinstance(named, type) else named(model)

    def _removed_runner(self, model: Model) -> Runner | None:
        """It still has its own routes."""
        for runner in self._directory.runners:
            if runner.name == model.name and runner.runnable is self._runnable_for(model):
                return runner
        return None

    def _new_runner(self, model: Model) -> Runner:
        runner = Runner(self._runnable_for(model), init={"model": model}, name=model.name)
        if not self._has_route(runner):
            raise InvalidRequest(
                f"a model for {model.task} has routes of its own, which are fixed at the start: "
                "list one in extra_models, with on_demand, and then replace that"
            )
        self.group.enroll(served_model_of(runner))
        return runner

    def _check_unused(self, *names: str) -> None:
        used = [each.name for each in self._directory.served()] + [served.name for served in self.group.served_models]
        for name in names:
            if name in used:
                raise InvalidRequest(f"name: {name!r} is served already: replace it, or give another name", "name")
            used.append(name)


def _model_of(served: ServedModel) -> Model | None:
    model = served.spec.init.get("model")
    return model if isinstance(model, Model) else None


def _untrusted(model: Model) -> Model:
    return replace(model, own_settings={**model.own_settings, "trust_remote_code": False})
