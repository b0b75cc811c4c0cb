"""The commands and their flags. Each imports its work when it runs, so that --help is instant."""

from pathlib import Path
from typing import Any

import click

from bentobelt.address import DEFAULT_PORT
from bentobelt.cli.commands import DEFAULT_URL, Command, CommandWithSettings
from bentobelt.cli.model_commands import models

WORKLOADS = ("solo", "chat", "burst", "prefix", "stall", "schema", "one", "four", "sixteen", "read", "agents")
api_key = click.option("--api-key", envvar="OPENAI_API_KEY", help="The server's key, or $OPENAI_API_KEY")


@click.group("belt")
@click.version_option(package_name="bentobelt", message="bentobelt %(version)s")
def main() -> None:
    """Share one model on one device, safely and fast."""


@main.command(cls=CommandWithSettings, epilog="docs/settings.md explains these, and gives vLLM's names for them.")
@click.argument("model", required=False)
@click.option("--host", help="By default loopback")
@click.option("--port", type=click.IntRange(1, 65535), help=f"By default {DEFAULT_PORT}")
def serve(host: str | None, port: int | None, **flags: Any) -> None:
    """Serve a model. MODEL is a hub id, a folder, a GGUF file or ORG/REPO:Q4_K_M."""
    from bentobelt.cli import project

    project.serve(host, port, flags)


@main.command(cls=Command)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--model", help="A hub id, a folder or a GGUF file; by default all those of the settings")
@click.option("--revision", help="Pin the model to this branch, tag or commit on the hub")
@click.option("--carry", is_flag=True, help="Copy every model and adapter into the project, to start offline")
def init(folder: Path, model: str | None, revision: str | None, carry: bool) -> None:
    """Write a BentoML project into FOLDER. It serves, builds and containerizes on its own."""
    from bentobelt.cli import new_project

    new_project.init(folder, model, revision, carry)
    click.echo(f"Wrote {folder}. There, run `bentoml serve` or `bentoml build`.")


@main.command(cls=CommandWithSettings)
@click.argument("model")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with sizes in bytes")
def inspect(as_json: bool, **flags: Any) -> None:
    """Say how a language model would run here, and whether it fits. It reads no weights."""
    from bentobelt.cli.inspection import report

    report(as_json, flags)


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
@click.option("--url", help="Use this server, at low priority, and load no model here")
@click.option("--model", help="For every request, whatever its line names")
@click.option("--format", "file_format", type=click.Choice(["jsonl", "text"]), help="Detected by default")
@click.option("--raw", is_flag=True, help="Continue each line of text, and do not send it as a chat message")
@click.option("--max-tokens", type=int, help="Where a line gives none; 256 for text")
@click.option("--temperature", type=float, help="Where a line gives none")
@click.option("--seed", type=int, help="Where a line gives none")
@click.option("--in-flight", type=click.IntRange(1, 2048), default=128, show_default=True, help="Requests at once")
@api_key
def batch(**options: Any) -> None:
    """Run a file of prompts. IN is OpenAI's batch JSONL, or has one prompt a line. Run it again to resume."""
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
    """Benchmark a server. By default it runs the workloads for a small model, from solo to schema."""
    from bentobelt.cli.bench import report

    report(**options)


main.add_command(models)
