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
from bentobelt.runtime.declaration import hook_names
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
    back.inner._lifecycle.group.close()


def test_workers_become_replicas_and_threads_concurrency():
    all_in = threading.Barrier(4, timeout=60)

    @bentobelt.service(workers=2, threads=2, path_prefix="/shop", settings=bentobelt.Settings(api_keys=["k"]), **QUIET)
    class Plain:
        def __init__(self):
            self.number = bentoml.server_context.worker_index or 1

        @bentoml.api
        def meet(self) -> int:
            all_in.wait()
            return self.number

    with serving(Plain) as http, ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: http.post("/shop/meet", json={}, headers={"x-api-key": "k"}), range(4))
        assert sorted(reply.json() for reply in replies) == [1, 1, 2, 2]
        assert [http.get(f"/shop/{route}").status_code for route in ("readyz", "live", "status")] == [200, 200, 401]
    assert Plain.config["workers"] == 1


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
    (entry,) = Plain.inner._lifecycle.group.entries
    length = entry.spec.methods["lengths"].batch.length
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
    with pytest.raises(SystemExit, match="runs a command of its own"):
        bentobelt.service(cmd=["true"])(Mixed)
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
