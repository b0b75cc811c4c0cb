"""`bentobelt models` and its subcommands. Like the others, each imports its work when it runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from bentobelt.cli.commands import DEFAULT_URL, Group


def _to_a_server(command: Callable[..., None]) -> Callable[..., None]:
    """These options may stand before the subcommand of `models`, or after it."""
    url = click.option("--url", help=f"By default {DEFAULT_URL}")
    keys = ["BENTOBELT_ADMIN_KEY", "OPENAI_API_KEY"]
    key = click.option("--admin-key", "--api-key", "key", help=f"Or ${keys[0]}. Any key can list", envvar=keys)
    return url(key(command))


def _model_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--revision", help="A branch, tag or commit on the hub"),
        click.option("--task", help="Detected by default"),
        click.option("--dtype", help="The precision of its weights"),
        click.option("--kv-cache-tokens", type=int, help="Its KV cache's size"),
        click.option("--max-context", type=int, help="Its context length"),
        click.option("--on-demand/--no-on-demand", default=None, help="Whether it may be unloaded for others"),
        click.option("--unload-after-s", type=float, help="Unload it after this much idle time, if it is on demand"),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(cls=Group, invoke_without_command=True)
@_to_a_server
@click.pass_context
def models(ctx: click.Context, url: str | None, key: str | None) -> None:
    """List or change a running server's models. Changes last until it is restarted."""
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
