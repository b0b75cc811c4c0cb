"""The models that the settings name."""

from dataclasses import replace

from bentobelt.checkpoints.model import Model, find
from bentobelt.errors import StartupError
from bentobelt.settings import ExtraModel, Settings

LANGUAGE_SETTINGS = (
    "kv_cache_dtype",
    "max_running",
    "kv_cache_tokens",
    "max_context",
    "chat_template",
    "draft_model",
)


def configured_models(settings: Settings | None = None) -> list[Model]:
    """`model`, then `extra_models`. For a service's module: a bad setting or name ends the process with one line."""
    try:
        return find_models(settings or Settings())
    except StartupError as error:
        raise SystemExit(f"bentobelt: {error}") from None


def find_models(settings: Settings) -> list[Model]:
    first = ExtraModel(model=settings.model, task=settings.task, name=settings.name, revision=settings.revision)
    return [_find(first), *(_on_its_own(_find(entry)) for entry in settings.extra_models)]


def _on_its_own(model: Model) -> Model:
    """The first model's template and draft model would be wrong for any other."""
    return replace(model, own_settings={"chat_template": None, "draft_model": None, **model.own_settings})


def _find(entry: ExtraModel) -> Model:
    model = find(**entry.model_dump(exclude_none=True))
    if model.task == "generation":
        return model
    for name, value in model.own_settings.items():
        holds_anyway = value == "auto"
        if name in LANGUAGE_SETTINGS and not holds_anyway:
            raise StartupError(
                f"setting extra_models: {name} is for language models, not for {model.task}: {model.name}"
            )
    return model
