"""The template project: running it as it is, and writing it out."""

import errno
import json
import os
import runpy
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bentobelt import machine
from bentobelt.address import DEFAULT_HOST, DEFAULT_PORT
from bentobelt.checkpoints.model import Model, absolute, as_given, checkpoint_of, find
from bentobelt.errors import StartupError
from bentobelt.generation.catalog import find_models
from bentobelt.generation.template_files import anchored
from bentobelt.settings import Settings
from bentobelt.settings.keys import KEY_SETTINGS
from bentobelt.settings.sources import PREFIX

if TYPE_CHECKING:
    from bentobelt.runtime.runner import Runner

PACKAGE = Path(__file__).parents[1]
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent  # a wheel's, or a checkout's


def export(flags: dict[str, Any]) -> Settings:
    """Put the settings into the environment, with absolute paths, since the template runs in another directory."""
    given = {name: value for name, value in flags.items() if value is not None}
    if "config" in given:
        os.environ[f"{PREFIX}CONFIG"] = given.pop("config")
    settings = Settings(**given)
    first, *extra = [_entry(model) for model in find_models(settings)]
    no_keys = {name for name in KEY_SETTINGS if not getattr(settings, name)}
    values = settings.model_dump(exclude=no_keys, exclude_none=True) | first
    for entry in (values, *extra):
        if entry.get("chat_template"):
            entry["chat_template"] = anchored(entry["chat_template"])
        if entry.get("draft_model"):
            entry["draft_model"] = as_given(find(entry["draft_model"], "generation"))
        if entry.get("adapters"):
            entry["adapters"] = {name: absolute(location) for name, location in entry["adapters"].items()}
    values["extra_models"] = extra
    values["config"] = os.devnull  # all that a file said is among the values
    for name, value in values.items():
        os.environ[PREFIX + name.upper()] = value if isinstance(value, str) else json.dumps(value)
    return Settings()


def _entry(model: Model) -> dict[str, Any]:
    checkpoint = checkpoint_of(model)
    entry = {"model": as_given(model), "task": model.task, "name": model.name}
    if checkpoint.revision:
        entry["revision"] = checkpoint.revision
    return {**entry, **model.own_settings}


def serve(host: str | None, port: int | None, flags: dict[str, Any]) -> None:
    export(flags)
    _check_port(host or os.environ.get("BENTOML_HOST") or DEFAULT_HOST, port or _port_from_environment())
    command = ["bentoml", "serve", "service:Service", f"--working-dir={TEMPLATE}"]
    if host:
        command.append(f"--host={host}")
    if port:
        command.append(f"--port={port}")
    sys.argv = command
    with machine.seldom_collecting():  # in this process, since a new one would import much of the same again
        runpy.run_module("bentoml", run_name="__main__")


def _port_from_environment() -> int:
    given = os.environ.get("BENTOML_PORT") or str(DEFAULT_PORT)
    if not given.strip().isdecimal() or int(given) > 65535:
        raise StartupError(f"BENTOML_PORT must be a number up to 65535, not {given!r}")
    return int(given)


def _check_port(host: str, port: int) -> None:
    """BentoML would say it in a traceback."""
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"port {port} is in use: stop what listens there, or give another --port") from None


def template_runners() -> list["Runner"]:
    """Those of the exported settings, not yet started."""
    sys.path.insert(0, str(TEMPLATE))
    runners: list[Runner] = runpy.run_path(str(TEMPLATE / "service.py"))["runners"]
    return runners
