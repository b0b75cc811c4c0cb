"""The template project: running it as it is, and writing it out."""

import errno
import json
import os
import runpy
import shutil
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

import adaptive_batching
from bentobelt.errors import StartupError
from bentobelt.models import files
from bentobelt.settings import DEFAULT_FILE, PREFIX, Settings

if TYPE_CHECKING:
    from bentobelt.runtime.runner import Runner

PACKAGE = Path(__file__).parents[1]
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").is_dir() else PACKAGE.parent  # a wheel's, or a checkout's


def export(flags: dict[str, Any]) -> Settings:
    """Put the settings into the environment, with folders resolved, since the template runs in another directory."""
    given = {name: value for name, value in flags.items() if value is not None}
    if "config" in given:
        os.environ[f"{PREFIX}CONFIG"] = given.pop("config")
    settings = Settings(**given)
    found = [files.find(each.model, each.task, each.name) for each in settings._models()]
    first, *extra = ({"model": each.location, "task": each.task, "name": each.name} for each in found)
    values = settings.model_dump(exclude_none=True) | first | {"extra_models": extra, "config": os.devnull}
    for name, value in values.items():
        os.environ[PREFIX + name.upper()] = value if isinstance(value, str) else json.dumps(value)
    return Settings()


def serve(host: str | None, port: int | None, flags: dict[str, Any]) -> None:
    export(flags)
    _check_port(host or "127.0.0.1", port or int(os.environ.get("BENTOML_PORT") or 3000))
    address = [f"--{name}={value}" for name, value in {"host": host, "port": port}.items() if value]
    command = ["-P", "-m", "bentoml", "serve", "service:Service", f"--working-dir={TEMPLATE}", *address]
    os.execv(sys.executable, [sys.executable, *command])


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


def init(folder: Path, model: str | None, carry: bool) -> None:
    """bentobelt is on no index, so its source goes into the project, and from there into the Bento."""
    if folder.exists() and any(folder.iterdir()):
        raise StartupError(f"{folder} is not empty")
    found = files.find(model or Settings().model)
    is_folder = Path(found.location).is_dir()
    if carry and not is_folder:  # loading it fetches just the files that it needs
        export({"model": found.location, "extra_models": []})
        with template_runners()[0]:
            pass
    left_out = shutil.ignore_patterns("__pycache__", "template", ".*")
    for package in (TEMPLATE / "runners", PACKAGE, Path(adaptive_batching.__file__).parent):
        shutil.copytree(package, folder / package.name, ignore=left_out)
    for name in ("service.py", "bentofile.yaml"):
        shutil.copy(TEMPLATE / name, folder)
    if (carry or is_folder) and (config := found.file("config.json")):  # a folder elsewhere would not be in the Bento
        shutil.copytree(config.parent, folder / files.CARRIED / found.name, ignore=left_out)
    (folder / DEFAULT_FILE).write_text(yaml.safe_dump({"model": found.name}))
    (folder / ".gitignore").write_text(f".env\n__pycache__/\n/{files.CARRIED}/\n")
