"""Starting a service's worker processes as BentoML starts its own, so that each imports the service in the same way."""

import sys
from typing import Any

import bentoml
import psutil

from bentobelt.machine import child_environment
from bentobelt.runtime.calls.loops import Command, WorkerCommand

SCRIPT = "_bentoml_impl.worker.service"


def worker_command(service: Any) -> WorkerCommand | None:
    """None unless `bentoml serve` has started this process for this service."""
    if SCRIPT not in sys.orig_argv or bentoml.server_context.service_name != service.name:
        return None
    arguments = [sys.executable, *sys.orig_argv[1:]]
    if service.bento:  # by its tag, a later worker could get a later Bento
        arguments[arguments.index(SCRIPT) + 1] = str(service.bento.path)
    # As it was before the service's module could set anything, such as a GPU by the worker's number.
    environment = psutil.Process().environ() | {"PYTHONPATH": child_environment()["PYTHONPATH"]}

    def command(number: int) -> Command:
        return Command([*arguments, "--worker-id", str(number)], environment, service.working_dir)

    return command
