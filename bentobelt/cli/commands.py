"""The kinds of command, and the address that they assume."""

from typing import Any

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
                self.params.append(_flag(name, field.description, is_switch=field.annotation is bool))
        if "config" not in taken:
            self.params.append(click.Option(["--config"], metavar="FILE", help="A YAML file of settings"))
        return super().get_params(ctx)


def _flag(setting: str, description: str | None, is_switch: bool) -> click.Option:
    """It is None unless given, so that variables and files can speak."""
    names = ["--" + setting.replace("_", "-")]
    if is_switch:
        return click.Option(names, default=None, help=description, is_flag=True)
    return click.Option(names, default=None, help=description, metavar="VALUE")
