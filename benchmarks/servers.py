"""Starting and stopping servers on loopback, for benchmarks and tests."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log_file: Path

    @property
    def log(self) -> str:
        return self.log_file.read_text(errors="replace")

    def get(self, route: str) -> Any:
        with urllib.request.urlopen(self.url + route, timeout=60) as reply:
            return json.load(reply)

    def engine(self) -> dict[str, Any]:
        return next(row for row in self.get("/status") if row["method"] == "step")

    def memory(self) -> int:
        """Resident bytes of all its processes, with pages that they share counted once."""
        parent = psutil.Process(self.process.pid)
        return sum(each.memory_full_info().pss for each in (parent, *parent.children(recursive=True)))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(
    command: list[str], ready: str | None = "/readyz", cwd: Path = ROOT, **environment: Any
) -> Iterator[Server]:
    """Run `command --port N`, and wait until the route `ready` answers."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("wb") as log:
        variables = os.environ | {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": folder}
        variables |= {name: str(value) for name, value in environment.items()}
        process = subprocess.Popen(
            [*command, "--port", str(port)], cwd=cwd, env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            if ready:
                _wait_for(server, ready)
            yield server
        finally:
            _stop(process)


def bentoml(service: str = "service:Service", **options: Any) -> contextlib.AbstractContextManager[Server]:
    return running([sys.executable, "-m", "bentoml", "serve", service], **options)


def _wait_for(server: Server, route: str) -> None:
    deadline = time.monotonic() + 600
    while True:
        with contextlib.suppress(OSError), urllib.request.urlopen(server.url + route, timeout=5):
            return
        if server.process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the server did not start:\n{server.log}")
        time.sleep(0.1)


def _stop(process: subprocess.Popen[bytes]) -> None:
    children = []
    if process.poll() is None:
        children = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    for each in (*children, process):
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
