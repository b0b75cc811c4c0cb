"""What `bentobelt/serving/bentoml` assumes of BentoML, uvicorn and asyncio, each checked on those alone.

When one of these fails after an upgrade, its name says what to mend. Raise the bounds in pyproject.toml once all pass.
"""

import asyncio
import copy
import importlib.util
import inspect
import selectors
import signal
import socket
import subprocess
import sys
import textwrap
import tomllib
from types import SimpleNamespace

import attrs
import bentoml
import bentoml.legacy
import pytest
import uvicorn
import yaml
from bentoml._internal.configuration.containers import BentoMLContainer
from bentoml._internal.context import trace_context
from bentoml._internal.resource import CpuResource
from bentoml.images import Image
from packaging.requirements import Requirement
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.testclient import TestClient
from uvicorn.lifespan.on import LifespanOn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from benchmarks.servers import ROOT
from bentobelt.runtime.replicas.device import SETTLING_TURNS
from bentobelt.serving.bentoml import connections, dependencies, image, marks, workers
from bentobelt.serving.bentoml.assembly import name_of

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
QUIET = {"metrics": {"enabled": False}}  # its metrics are set up once for a whole process


def service_with(members=None, **config):
    def double(self, number: int) -> int:
        return 2 * number

    return bentoml.service(**QUIET | config)(type("Plain", (), {"double": bentoml.api(double), **(members or {})}))


def test_each_version_that_is_assumed_of_has_an_upper_bound():
    ranges = {each.name: str(each.specifier) for each in map(Requirement, PROJECT["dependencies"])}
    assert all("<" in each for each in (ranges["bentoml"], ranges["uvicorn"], PROJECT["requires-python"]))


def test_the_bentofile_asks_for_what_the_package_does():
    declared = {
        *PROJECT["dependencies"],
        *(each for extra in PROJECT["optional-dependencies"].values() for each in extra),
    }
    listed = set(yaml.safe_load((ROOT / "bentofile.yaml").read_text())["python"]["packages"])
    assert {Requirement(each).name for each in listed - declared} == {"torch"}  # which it pins
    assert {Requirement(each).name for each in listed} >= set(image.REQUIRED)


def test_marks_bentomls_decorators_leave_what_is_looked_for():
    class Marked:
        other = bentoml.depends(url="http://127.0.0.1:1")
        weights = bentoml.models.HuggingFaceModel("org/name")
        stored = bentoml.models.BentoModel("name:latest")
        start = bentoml.on_startup(lambda self: None)
        stop = bentoml.on_shutdown(lambda self: None)
        deploy = bentoml.on_deployment(lambda: None)

    bentoml.asgi_app(Starlette())(Marked)
    assert [marks.hook_names(Marked, each) for each in ("startup", "shutdown", "deployment")] == [
        ["start"],
        ["stop"],
        ["deploy"],
    ]
    assert (marks.dependency_names(Marked), marks.model_names(Marked)) == (["other"], ["stored", "weights"])
    assert len(getattr(Marked, marks.APP_LISTS[0])) == 1
    assert marks.APP_LISTS[1] in inspect.getsource(bentoml.Service)
    assert marks.is_api(service_with().apis["double"])


def test_marks_a_legacy_method_keeps_its_function_and_is_filed_in_its_class():
    class Old(bentoml.legacy.Runnable):
        @bentoml.legacy.Runnable.method(batchable=True, batch_dim=1)
        def predict(self, rows):
            return "mine"

    member = vars(Old)["predict"]
    assert marks.is_legacy(member)
    assert (member.func(None, []), member.config.batchable, member.config.batch_dim) == ("mine", True, (1, 1))
    assert Old.bentoml_runnable_methods__["predict"] is member


def test_dependencies_bentomls_clients_have_these_names():
    from _bentoml_impl.client import AsyncHTTPClient, RemoteProxy, http, task

    known = {
        RemoteProxy.__name__,
        AsyncHTTPClient.__name__,
        *vars(http),
        *vars(task),
        *vars(sys.modules[RemoteProxy.__module__]),
    }
    assert known >= set(dependencies.CLIENT_TYPES)


def test_assembly_the_middleware_are_in_this_order_and_read_their_options_late():
    service = service_with(http={"cors": {"enabled": True, "access_control_allow_origins": ["*"]}})
    service.add_asgi_middleware(GZipMiddleware)
    app = service.to_asgi()
    names = [name_of(each) for each in app.user_middleware]
    assert names[-2] == "CORSMiddleware"
    assert {"OpenTelemetryMiddleware", "AccessLogMiddleware"} <= set(names[: names.index("GZipMiddleware")])
    assert "tracer_provider" in app.user_middleware[names.index("OpenTelemetryMiddleware")].kwargs
    assert app.middleware_stack is None
    assert [kind for kind, _ in service.middlewares] == [GZipMiddleware]


def test_paths_mounted_apps_are_a_list_and_the_index_is_a_route_of_that_name():
    service = service_with()
    mounted = Starlette()
    service.mount_asgi_app(mounted, "/own")
    assert [(app, path) for app, path, _ in service.mount_apps] == [(mounted, "/own")]
    assert [route.path for route in service.to_asgi().routes if getattr(route, "name", None) == "index"] == ["/"]


def test_endpoints_a_route_asks_the_instance_for_its_method_and_calls_local():
    async def triple(number):
        return 3 * number

    api = copy.copy(service_with().apis["double"])

    class Member:
        def __get__(self, instance, owner):
            return api if instance is None else SimpleNamespace(local=triple)

    with TestClient(service_with({"double": Member()}).to_asgi()) as client:
        assert client.post("/double", json={"number": 2}).json() == 6


def test_routes_an_input_class_reads_its_own_request():
    inputs = service_with().apis["double"].input_spec

    async def from_http_request(cls, request, serde):
        return (await serde.parse_request(request, cls)).model_copy(update={"number": 5})

    def double(self, number: int) -> int:
        return 2 * number

    own = type("Input", (inputs,), {"from_http_request": classmethod(from_http_request)})
    assert inputs.multipart_fields == []
    with TestClient(service_with({"double": bentoml.api(input_spec=own)(double)}).to_asgi()) as client:
        assert client.post("/double", json={"number": 2}).json() == 10


def test_class_service_the_private_modules_say_what_is_asked_of_them():
    service = service_with(workers=3, name="Counted")
    service.inject_config()
    assert BentoMLContainer.config.services["Counted"].workers.get() == 3
    assert CpuResource.from_system() > 0
    assert type(trace_context).request_id.fset is not None


def test_workers_the_script_takes_the_bento_first_and_the_last_worker_id():
    assert importlib.util.find_spec(workers.SCRIPT)
    command = importlib.import_module(workers.SCRIPT).main
    parsed = command.make_context("worker", ["bento", "--fd", "3", "--worker-id", "1", "--worker-id", "4"]).params
    assert (parsed["bento_identifier"], parsed["worker_id"]) == ("bento", 4)
    source = inspect.getsource(command.callback)
    assert source.index("service.to_asgi(") < source.index("uvicorn.Server(")


def test_image_it_is_frozen_with_the_bentos_folder_from_these_fields():
    assert list(inspect.signature(Image.freeze).parameters)[1] == "bento_fs"
    assert {"base_image", "commands", "python_requirements"} <= {field.name for field in attrs.fields(Image)}


@pytest.mark.slow
def test_supervisor_a_deployment_hook_runs_in_the_main_thread_of_the_workers_parent(tmp_path):
    (tmp_path / "service.py").write_text(
        textwrap.dedent("""
            import os, signal, threading, bentoml

            @bentoml.service
            class Asking:
                @bentoml.on_deployment
                def deploy():
                    os.environ["DEPLOYED"] = f"{os.getpid()} {threading.current_thread() is threading.main_thread()}"

                def __init__(self):
                    print("IS PARENT", os.environ["DEPLOYED"] == f"{os.getppid()} True", flush=True)
                    os.kill(os.getppid(), signal.SIGTERM)
        """)
    )
    command = [sys.executable, "-m", "bentoml", "serve", "service:Asking", "--host", "127.0.0.1", "--port", "0"]
    assert "IS PARENT True" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout


def test_connections_uvicorns_server_handles_sigterm_and_takes_a_protocol_class_during_its_start():
    seen = {}

    class Noting(HttpToolsProtocol):
        def on_headers_complete(self):
            super().on_headers_complete()
            seen["protocol"] = (self in self.connections, self.cycle.scope is self.scope, callable(self.app))

    async def app(scope, receive, send):
        if scope["type"] == "http":
            server.should_exit = True
            await send({"type": "http.response.start", "status": 204})
            return await send({"type": "http.response.body"})
        await receive()
        handler = signal.getsignal(signal.SIGTERM)
        seen["start"] = (handler.__self__ is server, server.started, server.config.http_protocol_class)
        server.config.http_protocol_class = Noting
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await send({"type": "lifespan.shutdown.complete"})

    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        asyncio.run(server.serve([listener]))
    assert seen == {"start": (True, False, HttpToolsProtocol), "protocol": (True, True, True)}
    assert server.config.timeout_keep_alive == connections.BENTOML_KEEP_ALIVE
    assert (len(server.servers), server.server_state.connections, server.lifespan.state) == (1, set(), {})
    assert {"config", "server_state", "app_state"} <= set(inspect.signature(HttpToolsProtocol).parameters)
    assert hasattr(HttpToolsProtocol, "send_400_response")


def test_worker_uvicorns_lifespan_runs_with_no_server_and_tells_of_a_failure():
    async def app(scope, receive, send):
        scope["state"]["begun"] = (await receive())["type"]
        await send({"type": "lifespan.startup.failed"})

    lifespan = LifespanOn(uvicorn.Config(app, lifespan="on", log_config=None))
    asyncio.run(lifespan.startup())
    assert (lifespan.should_exit, lifespan.state) == (True, {"begun": "lifespan.startup"})


def test_device_lock_asyncio_polls_its_selector_before_each_round_of_callbacks():
    events = []

    class Noting(selectors.DefaultSelector):
        def select(self, timeout=None):
            events.append("poll")
            return super().select(timeout)

    async def rounds():
        for _ in range(3):
            events.append("work")
            await asyncio.sleep(0)

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Noting())) as runner:
        runner.run(rounds())
    assert events[:6] == ["poll", "work"] * 3


def test_device_a_cancelled_task_has_ended_and_been_forgotten_after_a_few_rounds():
    async def cancel():
        tasks = {asyncio.create_task(asyncio.Event().wait())}
        await asyncio.sleep(0)
        for task in tasks:
            task.add_done_callback(tasks.discard)
            task.cancel()
        for _ in range(SETTLING_TURNS):
            await asyncio.sleep(0)
        return len(tasks)

    assert asyncio.run(cancel()) == 0
