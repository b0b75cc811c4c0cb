"""The models that the settings name."""

from bentobelt.errors import StartupError
from bentobelt.models.files import Model, find
from bentobelt.settings import Settings


def configured_models(settings: Settings | None = None) -> list[Model]:
    """`model`, then `extra_models`. For a service's module: a bad setting or name ends the process with one line."""
    try:
        settings = settings or Settings()
        return [find(each.model, each.task, each.name) for each in settings._models()]
    except StartupError as error:
        raise SystemExit(f"bentobelt: {error}") from None
