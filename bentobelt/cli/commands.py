"""The kinds of command, and the address that they assume."""

from typing import Any, get_args

import click

from bentobelt.address import DEFAULT_HOST, DEFAULT_PORT
from bentobelt.errors import BentobeltError

DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"


class Command(click.Command):
    """Shows our errors as one line."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BentobeltError, OSError) as error:
            raise click.ClickException(str(error)) from None


class Group(Command, click.Group):
    """Its commands' errors are one line too."""


class CommandWithSettings(Command):
    """Has a flag for every setting."""

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        from bentobelt.settings import Settings

        taken = {param.name for param in self.params}
        for name, field in Settings.model_fields.items():
            if name not in taken:
                self.params.append(_flag(name, field))
        if "config" not in taken:
            self.params.append(click.Option(["--config"], metavar="FILE", help="A YAML file of settings"))
        return super().get_params(ctx)


def _flag(setting: str, field: Any) -> click.Option:
    """It is None unless given, so that it overrides no variable or file."""
    names = ["--" + setting.replace("_", "-")]
    if field.annotation is bool:
        return click.Option(names, default=None, help=field.description, is_flag=True)
    literals = [each for kind in (field.annotation, *get_args(field.annotation)) for each in get_args(kind)]
    choices = ", ".join(each for each in literals if isinstance(each, str))
    notes = [field.description, choices and f"[{choices}]", field.default and f"[default: {field.default}]"]
    return click.Option(names, default=None, help=" ".join(filter(None, notes)), metavar="VALUE")
