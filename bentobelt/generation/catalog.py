"""The models that the settings name."""

from collections.abc import Mapping
from dataclasses import replace

from bentobelt import server_state
from bentobelt.checkpoints.adapters import AdapterFiles
from bentobelt.checkpoints.model import Model, checkpoint_of, find
from bentobelt.errors import StartupError
from bentobelt.settings import ExtraModel, Settings

ENGINE_SETTINGS = ("kv_cache_dtype", "max_running", "kv_cache_tokens", "max_context")
LANGUAGE_SETTINGS = (*ENGINE_SETTINGS, "state_slots", "chat_template", "draft_model", "adapters")


def configured_models(settings: Settings | None = None) -> list[Model]:
    """`model`, then `extra_models`. For a service's module: a bad setting or name ends the process with one line.

    A worker that is started again gets what the first one found, since the files of a replaced model may have gone.
    """
    try:
        settings = settings or Settings()
        named = repr(settings.model_dump(include={"model", "task", "name", "revision", "extra_models", "adapters"}))
        models: list[Model] | None = server_state.read(named)
        if models is None:
            models = find_models(settings)
            server_state.write(named, [model._afresh() for model in models])
        return models
    except StartupError as error:
        raise SystemExit(f"bentobelt: {error}") from None


def find_models(settings: Settings) -> list[Model]:
    first = ExtraModel(model=settings.model, task=settings.task, name=settings.name, revision=settings.revision)
    models = [find_entry(first), *(on_its_own(find_entry(entry)) for entry in settings.extra_models)]
    if settings.adapters and models[0].task != "generation":
        raise StartupError(f"setting adapters: they are for language models, not for {models[0].task}")
    names = [model.name for model in models]
    for model in models:
        for files in adapters_of(model, model.own_settings.get("adapters", settings.adapters)):
            if files.name in names:
                raise StartupError(f"setting adapters: the name {files.name!r} is used twice")
            names.append(files.name)
    return models


def adapters_of(model: Model, locations: Mapping[str, str]) -> list[AdapterFiles]:
    """Raises StartupError for all that can be refused without their weights."""
    adapters = [AdapterFiles.find(name, location) for name, location in locations.items()]
    for files in adapters:
        checkpoint = checkpoint_of(model)
        saved_as = (checkpoint.read_json("config.json") or {}).get("_name_or_path") or ""
        files.check_base(checkpoint.location, model.name, str(saved_as))
    return adapters


def on_its_own(model: Model) -> Model:
    """The first model's template, draft model and adapters would be wrong for any other."""
    not_inherited: dict[str, object] = {"chat_template": None, "draft_model": None, "adapters": {}}
    return replace(model, own_settings={**not_inherited, **model.own_settings})


def find_entry(entry: ExtraModel) -> Model:
    model = find(**entry.model_dump(exclude_none=True))
    if model.task == "generation":
        return model
    for name, value in model.own_settings.items():
        holds_anyway = value in ("auto", {})
        is_for_its_engine = name in ENGINE_SETTINGS and model.task == "seq2seq" and model.is_tuned_encoder_decoder
        if name in LANGUAGE_SETTINGS and not holds_anyway and not is_for_its_engine:
            raise StartupError(
                f"setting extra_models: {name} is for language models, not for {model.task}: {model.name}"
            )
    return model
