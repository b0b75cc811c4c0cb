"""The commands and their flags. Each imports its work when it runs, so that --help is instant."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bentobelt.address import DEFAULT_HOST, DEFAULT_PORT
from bentobelt.errors import BentobeltError

DEFAULT_URL = f"http://{DEFAULT_HOST}:{DEFAULT_PORT}"
WORKLOADS = ("solo", "chat", "burst", "prefix", "stall", "schema", "one", "four", "sixteen", "read")
api_key = click.option("--api-key", envvar="OPENAI_API_KEY", help="The server's key, or $OPENAI_API_KEY")


class Command(click.Command):
    """Shows our errors as one line."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BentobeltError, OSError) as error:
            raise click.ClickException(str(error)) from None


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


@click.group("belt")
@click.version_option(package_name="bentobelt", message="bentobelt %(version)s")
def main() -> None:
    """Share one model on one device, safely and fast."""


@main.command(cls=CommandWithSettings)
@click.argument("model", required=False)
@click.option("--host", help="By default loopback")
@click.option("--port", type=click.IntRange(1, 65535), help=f"By default {DEFAULT_PORT}")
def serve(host: str | None, port: int | None, **flags: Any) -> None:
    """Serve MODEL, a hub id, a folder, a GGUF file or ORG/REPO:Q4_K_M, with the runner for its kind."""
    from bentobelt.cli import project

    project.serve(host, port, flags)


@main.command(cls=Command)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", help="A hub id, a folder or a GGUF file; by default that of the settings")
@click.option("--revision", help="Pin the model to this branch, tag or commit on the hub")
@click.option("--carry", is_flag=True, help="Copy the model into the project, so that its Bento starts offline")
def init(folder: Path, model: str | None, revision: str | None, carry: bool) -> None:
    """Write a project into FOLDER, which serves, builds and containerizes on its own."""
    from bentobelt.cli import project

    project.init(folder, model, revision, carry)
    click.echo(f"Wrote {folder}. There, run `bentoml serve` or `bentoml build`.")


@main.command(cls=Command)
@click.option("--url", default=DEFAULT_URL, show_default=True)
@click.option("--model", help="By default the server's first")
@click.option("--system", help="A system message")
@click.option("--max-tokens", type=int, help="For each answer")
@api_key
def chat(**options: Any) -> None:
    """Talk to a running server, a line at a time."""
    from bentobelt.cli.chat import talk

    talk(**options)


@main.command(cls=CommandWithSettings)
@click.argument("source", metavar="IN", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option(
    "-o", "--out", required=True, type=click.Path(dir_okay=False, readable=False, path_type=Path), help="JSONL"
)
@click.option("--url", help="Run as bulk work on this server, and not locally")
@click.option("--model", help="For every request, whatever its line names")
@click.option("--format", "file_format", type=click.Choice(["jsonl", "text"]), help="By default told from the file")
@click.option("--raw", is_flag=True, help="Continue each line of text, and do not send it as a chat message")
@click.option("--max-tokens", type=int, help="Where a line gives none; 256 for text")
@click.option("--temperature", type=float, help="Where a line gives none")
@click.option("--seed", type=int, help="Where a line gives none")
@click.option("--in-flight", type=click.IntRange(1, 2048), default=128, show_default=True, help="Requests at once")
@api_key
def batch(**options: Any) -> None:
    """Run IN: OpenAI's batch JSONL, or one prompt a line. Run it again to resume."""
    from bentobelt.cli.batch import run

    run(**options)


@main.command(cls=Command)
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOADS))
@click.option("--url", default=DEFAULT_URL, show_default=True, help="Any OpenAI-compatible server")
@click.option("--model", help="By default the server's first")
@click.option("--seconds", type=click.FloatRange(1), default=900, show_default=True, help="Cut a workload short")
@click.option("--json", "json_file", type=click.File("w"), help="Also write the figures here; - for JSON alone")
@api_key
def bench(**options: Any) -> None:
    """Load a server with these workloads, or with the first six. The last four are for a large model."""
    from bentobelt.cli.bench import report

    report(**options)


class Group(Command, click.Group):
    """Its commands' errors are one line too."""


def _to_a_server(command: Callable[..., None]) -> Callable[..., None]:
    """These options may stand before the subcommand of `models`, or after it."""
    url = click.option("--url", help=f"By default {DEFAULT_URL}")
    keys = ["BENTOBELT_ADMIN_KEY", "OPENAI_API_KEY"]
    key = click.option("--admin-key", "--api-key", "key", help=f"Or ${keys[0]}. Any key can list", envvar=keys)
    return url(key(command))


def _model_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--revision", help="A branch, tag or commit on the hub"),
        click.option("--task", help="By default told from its files"),
        click.option("--dtype", help="As the setting; so are the next four"),
        click.option("--kv-cache-tokens", type=int),
        click.option("--max-context", type=int),
        click.option("--on-demand/--no-on-demand", default=None),
        click.option("--unload-after-s", type=float),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@main.group(cls=Group, invoke_without_command=True)
@_to_a_server
@click.pass_context
def models(ctx: click.Context, url: str | None, key: str | None) -> None:
    """List the models of a running server, or change them until it is restarted."""
    if ctx.invoked_subcommand is None:
        from bentobelt.cli.models import show

        show(url or DEFAULT_URL, key)


@models.command()
@click.argument("model")
@click.option("--name", help="What requests call it; by default its hub id or folder name")
@click.option("--adapter-of", "parent", metavar="NAME", help="MODEL is a LoRA adapter for the model of this name")
@_model_options
@_to_a_server
def add(**options: Any) -> None:
    """Serve MODEL too: a hub id, a folder or a GGUF file."""
    if options["parent"] and not options["name"]:
        options["name"] = Path(options["model"]).absolute().name
    _change("add", **options)


@models.command()
@click.argument("name")
@click.argument("model", required=False)
@_model_options
@_to_a_server
def replace(**options: Any) -> None:
    """Serve MODEL as the model or adapter NAME. Without MODEL, read NAME's own files again."""
    _change("replace", **options)


@models.command()
@click.argument("name")
@_to_a_server
def remove(**options: Any) -> None:
    """Serve the model or adapter NAME no more, once its running requests have ended."""
    _change("remove", **options)


@models.command()
@click.argument("name")
@_to_a_server
def load(**options: Any) -> None:
    """Load NAME now, and not at its next request."""
    _change("load", **options)


@models.command()
@click.argument("name")
@_to_a_server
def unload(**options: Any) -> None:
    """Free NAME's memory, once its running requests have ended. Its next request loads it again."""
    _change("unload", **options)


def _change(action: str, url: str | None, key: str | None, **fields: Any) -> None:
    from bentobelt.cli.models import change

    ctx = click.get_current_context()
    before = ctx.parent.params if ctx.parent else {}
    if ctx.get_parameter_source("key") is not click.core.ParameterSource.COMMANDLINE:
        key = before.get("key")
    change(action, url or before.get("url") or DEFAULT_URL, key, **fields)
