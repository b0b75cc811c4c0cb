"""BentoML's decorators on a Runnable, ours on a plain class, and tracing. Each service runs in this process."""

import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor

import anyio
import bentoml
import fastapi
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from starlette.testclient import TestClient

import bentobelt
from bentobelt.runtime.declaration import methods
from bentobelt.serving.bentoml.marks import hook_names
from tests.waiting import eventually

QUIET = {"metrics": {"enabled": False}}  # BentoML's can be registered only once in a process
TOGETHER = bentobelt.Batching(max_size=3, flush_after_ms=60_000)


def serving(service, provider=None):
    app = service.to_asgi()
    for middleware in app.user_middleware if provider else ():
        if "tracer_provider" in middleware.kwargs:
            middleware.kwargs.update(tracer_provider=provider, excluded_urls=None)
        if "tracer" in middleware.kwargs:
            middleware.kwargs["tracer"] = provider.get_tracer("test")
    return TestClient(app)


class Doubler(bentobelt.Runnable):
    @bentobelt.method
    def double(self, number: int) -> int:
        return 2 * number


def test_bentomls_decorators_work_on_a_runnable():
    app = fastapi.FastAPI()
    happened = []

    @bentoml.asgi_app(app, path="/app")
    @bentobelt.service(replicas=2)
    class Model(Doubler):
        def __init__(self):
            self.factor = 3

        @bentoml.on_startup
        async def warm(self):
            happened.append(("start", threading.current_thread().name))

        @bentoml.on_shutdown
        def cool(self):
            happened.append(("stop", threading.current_thread().name))

        @bentoml.api(batchable=True, route="/many")
        def scale(self, numbers: list[int]) -> list[int]:
            return [self.factor * number for number in numbers]

        @bentobelt.method(batch=bentobelt.Batching(), route="/v2/sign")
        def sign(self, texts: list[str], ctx: bentoml.Context) -> list[str]:
            return [text + ctx.request.headers["x-mark"] for text in texts]

        @app.get("/factor")
        def show(self):
            return [self.factor, self.double(self.factor)]

    with serving(Model) as http, ThreadPoolExecutor(4) as pool:
        assert http.post("/many", json={"numbers": [1, 2]}).json() == [3, 6]
        assert http.get("/app/factor").json() == [3, 6]
        signed = pool.map(lambda mark: http.post("/v2/sign", json={"texts": ["a"]}, headers={"x-mark": mark}), "1234")
        assert [reply.json() for reply in signed] == [["a1"], ["a2"], ["a3"], ["a4"]]
    assert happened == [("start", "bentobelt-cpu")] * 2 + [("stop", "bentobelt-cpu")] * 2


def test_a_runnables_models_and_dependencies_reach_its_service():
    back = bentobelt.service(Doubler)

    class Model(bentobelt.Runnable):
        weights = bentoml.models.BentoModel("scaler:1")
        hub = bentoml.models.HuggingFaceModel("example/tiny")
        doubler = bentoml.depends(back)

        @bentobelt.method
        def quadruple(self, number: int) -> int:
            return self.doubler.double(self.doubler.double(number))

    service = bentobelt.service(Model)
    assert {id(model) for model in service.models} == {id(Model.weights), id(Model.hub)}
    assert list(service.all_services()) == ["Model", "Doubler"]
    with serving(service) as http:
        assert http.post("/quadruple", json={"number": 2}).json() == 8
    back.lifecycle.group.close()


def test_threads_are_shared_by_all_plain_methods_and_generators_take_turns_on_them():
    entered = threading.Semaphore(0)
    release = threading.Event()
    inside = []

    @bentobelt.service(threads=2, path_prefix="/shop", settings=bentobelt.Settings(api_keys=["k"]), **QUIET)
    class Plain:
        @bentoml.api
        def first(self) -> int:
            inside.append(1)
            entered.release()
            release.wait(60)
            return len(inside)

        @bentoml.api
        def second(self) -> Iterator[str]:
            yield str(release.is_set())

    def post(route):
        return http.post(f"/shop/{route}", json={}, headers={"x-api-key": "k"}).text

    def running():
        return {row["method"]: row["running"] for row in http.get("/shop/status", headers={"x-api-key": "k"}).json()}

    with serving(Plain) as http, ThreadPoolExecutor(6) as pool:
        held = [pool.submit(post, "first") for _ in range(2)]
        assert all(entered.acquire(timeout=60) for _ in held)
        streams = [pool.submit(post, "second") for _ in range(4)]
        eventually(lambda: running() == {"first": 2, "second": 4})
        release.set()
        assert [each.result() for each in held + streams] == ["2"] * 2 + ["True"] * 4
        assert [http.get(f"/shop/{route}").status_code for route in ("readyz", "live", "status")] == [200, 200, 401]


def test_a_command_of_its_own_is_left_to_bentoml(caplog):
    class Proxy:
        def __command__(self):
            return ["true"]

    for service in (bentobelt.service(Proxy), bentobelt.service(cmd=["true"], workers=3)(type("Proxy", (), {}))):
        assert type(service) is bentoml.Service
        assert service.has_custom_command()
        assert not service.middlewares
        caplog.clear()
        (hook,) = hook_names(service.inner, "deployment")
        getattr(service.inner, hook)()
        assert [record.message.partition(",")[0] for record in caplog.records] == ["Proxy runs a command of its own"]
    assert service.config == {"workers": 3}
    with pytest.raises(SystemExit, match="no key can be asked for"):
        bentobelt.service(Proxy, settings=bentobelt.Settings(api_keys=["k"]))


def test_a_plain_class_has_bentomls_defaults_unless_the_settings_say_otherwise():
    def built(config, **settings):
        service = bentobelt.service(type("Plain", (), {}), settings=bentobelt.Settings(**settings), **config)
        own = service.lifecycle.settings
        return service.config["traffic"]["timeout"], own.drain_s, own.max_body_bytes, own.max_upload_bytes

    assert built({"traffic": {"timeout": 5}}) == (5, 86400, 2**28, 2**31)
    assert built({"traffic": {"timeout": 5}}, timeout_s=7, drain_s=3, max_body_bytes=99) == (7, 3, 99, None)


@pytest.mark.parametrize("retry", [False, True])
def test_batchable_runs_each_item_once_unless_it_asks_for_retries(retry):
    class Model(bentobelt.Runnable):
        @bentobelt.method(retry=retry)
        @bentoml.api(batchable=True)
        def modern(self, rows: list[int]) -> list[int]: ...

        @bentobelt.method(retry=retry)
        @bentobelt.Runnable.method(batchable=True)
        def legacy(self, rows): ...

        @bentoml.api(batchable=True)
        def unmarked(self, rows: list[int]) -> list[int]: ...

    declared = {name: (each.batch.retry, each.batch.keep_order) for name, each in methods(Model).items()}
    assert declared == {"modern": (retry, not retry), "legacy": (retry, not retry), "unmarked": (False, True)}


def test_an_option_that_cannot_hold_is_refused_by_name():
    def runner(decorate):
        bentobelt.Runner(type("Model", (bentobelt.Runnable,), {"work": decorate(lambda self, rows: rows)}))

    with pytest.raises(TypeError, match="retry is for a method with batchable=True"):
        runner(bentobelt.method(retry=True))
    with pytest.raises(TypeError, match="a Batching has a retry of its own"):
        runner(bentobelt.method(retry=True, batch=bentobelt.Batching()))
    with pytest.raises(TypeError, match="cancellable=False is for a plain class"):
        runner(bentobelt.method(cancellable=False))


def test_our_decorator_sets_a_concurrency_and_the_queue_is_bounded():
    release = threading.Event()

    @bentobelt.service(settings=bentobelt.Settings(max_waiting=1), **QUIET)
    class Plain:
        @bentobelt.method(concurrency=2)
        @bentoml.api
        async def hold(self) -> AsyncIterator[str]:
            await anyio.to_thread.run_sync(release.wait, 90)
            yield "done"

    def lane():
        (row,) = http.get("/status").json()
        return row["running"], row["waiting"]["slots"]

    with serving(Plain) as http, ThreadPoolExecutor(3) as pool:
        eventually(lambda: http.get("/readyz").is_success)
        held = [pool.submit(http.post, "/hold", json={}) for _ in range(3)]
        eventually(lambda: lane() == (2, 1))
        refused = http.post("/hold", json={})
        release.set()
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert [each.result().text for each in held] == ["done"] * 3


def test_a_plain_class_is_still_called_as_an_object():
    @bentobelt.service
    class Plain:
        @bentoml.api(batchable=True)
        def lengths(self, texts: list[str]) -> list[int]:
            return [len(text) for text in texts]

    assert Plain().lengths(["ab"]) == [2]
    (served,) = Plain.lifecycle.group.served_models
    length = served.spec.methods["lengths"].batch.length
    assert length("a" * 100) > length("a")


def test_what_cannot_work_stops_the_start():
    class Mixed:
        @bentobelt.method
        def triple(self, number: int) -> int:
            return 3 * number

    class Misnamed(bentobelt.Runnable):
        @bentobelt.method
        def sign(self, text: str, call: bentoml.Context) -> str:
            return text

    (hook,) = hook_names(bentoml.service(Mixed).inner, "deployment")
    with pytest.raises(SystemExit, match=r"Mixed uses @bentobelt\.method"):
        getattr(Mixed, hook)()
    assert hook not in hook_names(bentobelt.service(Mixed).inner, "deployment")
    with pytest.raises(SystemExit, match="must be named ctx or context"):
        bentobelt.service(Misnamed)
    with pytest.raises(ValueError, match="a path that starts with /"):
        bentobelt.method(route="triple")(lambda self: None)


def test_a_traced_request_has_spans_for_its_wait_and_its_run_and_none_for_its_items():
    class Traced(bentobelt.Runnable):
        @bentobelt.method(batch=TOGETHER)
        def negate(self, numbers: list[int]) -> list[int]:
            return [-number for number in numbers]

        @bentobelt.method(count_tokens=lambda self: 4)
        def count(self) -> Iterator[str]:
            yield from "abcdef"

    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    with serving(bentobelt.service(Traced), provider) as http:
        assert http.post("/count", json={}).text == "abcdef"
        wait, run, request = exporter.get_finished_spans()
        assert (wait.name, run.name) == ("Traced.count wait", "Traced.count run")
        assert wait.parent.span_id == run.parent.span_id == request.context.span_id
        assert wait.end_time == run.start_time
        assert run.attributes == {"gen_ai.usage.input_tokens": 4, "gen_ai.usage.output_tokens": 6}
        exporter.clear()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda number: http.post("/negate", json={"numbers": [number]}), range(3)))
    spans = exporter.get_finished_spans()
    (batch,) = [span for span in spans if span.name == "Traced.negate batch"]
    runs = [span for span in spans if span.name == "Traced.negate run"]
    assert len({span.context.trace_id for span in runs}) == batch.attributes["rows"] == 3
    assert {link.context.span_id for link in batch.links} == {span.context.span_id for span in runs}
    assert {link.context.span_id for span in runs for link in span.links} == {batch.context.span_id}


def test_a_generations_span_has_its_tokens(tiny):
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    runner = bentobelt.Runner(bentobelt.LanguageModel, init={"model": str(tiny)}, name="m")
    with serving(bentobelt.service(runner, app=bentobelt.openai_app([runner])), provider) as http:
        http.post("/v1/completions", json={"prompt": [5, 6, 7], "max_tokens": 9, "ignore_eos": True})
    (run,) = (span for span in exporter.get_finished_spans() if span.name == "m.outputs run")
    assert run.attributes == {"gen_ai.usage.input_tokens": 3, "gen_ai.usage.output_tokens": 9}


def test_a_path_prefix_and_an_uploads_type_do_not_lift_the_limits_on_json():
    runner = bentobelt.Runner(Doubler)
    with serving(bentobelt.service(runner, app=bentobelt.openai_app([runner]), path_prefix="/api")) as http:
        for route in ("/v1/completions", "/api/v1/completions", "/api/double"):
            reply = http.post(route, content=b"[" * 99, headers={"content-type": "application/octet-stream"})
            assert (reply.status_code, "limit of 64" in reply.text) == (400, True)
