"""The service layer, through `bentoml serve`."""

import contextlib
import io
import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import bentoml
import httpx
import numpy as np
import PIL.Image
import pytest

from benchmarks import servers
from tests.waiting import eventually

SERVICE = "tests.serving.probe_service:Service"
EVENTS = {"Accept": "text/event-stream"}


@pytest.fixture(scope="module")
def probe():
    with servers.bentoml(SERVICE, BENTOBELT_MAX_BODY_BYTES=100_000) as server:
        yield server


@pytest.fixture
def http(probe):
    with httpx.Client(base_url=probe.url, timeout=60) as session:
        yield session


def report(http):
    return http.post("/report", json={}).json()


def events(reply):
    blocks = [dict(line.split(": ", 1) for line in block.split("\n")) for block in reply.text.split("\n\n") if block]
    return [(block.get("event"), json.loads(block["data"])) for block in blocks]


def test_no_reentry_under_64_mixed_callers_with_timeouts_and_disconnects(http):
    def caller(number):
        chance, name = random.Random(number), f"caller{number}"
        for kind in chance.choices(["stream", "hang up", "batch", "plain", "time out", "abandon"], k=6):
            if kind == "stream":
                assert http.post("/stream", json={"name": name, "count": 3}).text == "".join(
                    f"{name}\n{index} " for index in range(3)
                )
            elif kind == "hang up":
                with http.stream("POST", "/stream", json={"name": name}) as reply:
                    next(reply.iter_raw())
            elif kind == "batch":
                assert http.post("/lengths", json={"texts": ["x" * number, ""]}).json() == [number, 0]
            elif kind == "plain":
                http.post("/work", json={}).raise_for_status()
            else:
                route, body = ("/work", {"seconds": 0.03}) if kind == "time out" else ("/wait", {})
                with contextlib.suppress(httpx.TimeoutException):
                    http.post(route, json=body, timeout=httpx.Timeout(60, read=0.02))

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(caller, range(64)))
    eventually(lambda: (report(http)["open"], report(http)["waiting"]) == (0, 0))
    assert (report(http)["reentries"], report(http)["most open"]) == (0, 4)


def test_four_streams_interleave(http):
    with contextlib.ExitStack() as streams:
        for name in "abcd":
            streams.enter_context(http.stream("POST", "/stream", json={"name": name}))
        turns = eventually(lambda: len(set((found := report(http)["turns"])[:4])) == 4 and found)
        assert turns[:4] == turns[4:]
    eventually(lambda: report(http)["open"] == 0)


def test_bentomls_own_client_and_spec_understand_the_routes(probe):
    with bentoml.SyncHTTPClient(probe.url) as client:
        assert client.lengths(["a", "bcd"]) == [1, 3]
        assert client.negate(np.ones((2, 3))).tolist() == [[-1] * 3] * 2
        assert "".join(client.stream("a", 2)) == "a\n0 a\n1 "
        assert list(client.points()) == [{"x": 1}]
        with pytest.raises(Exception, match=r"incomplete|peer closed"):
            list(client.stream("a", fail_at=2))
    body = probe.get("/docs.json")["paths"]["/stream"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert (list(body["properties"]), body["required"]) == (["name", "count", "fail_at"], ["name"])


def test_sse_keeps_items_apart_and_shows_a_failure_but_not_its_text(http, probe):
    assert events(http.post("/points", json={}, headers=EVENTS)) == [(None, {"x": 1})]
    reply = http.post("/stream", json={"name": "a", "fail_at": 2}, headers=EVENTS)
    *items, (kind, last) = events(reply)
    assert (items, kind) == ([(None, "a\n0 "), (None, "a\n1 ")], "error")
    assert "secret" not in reply.text
    assert reply.headers["x-request-id"] in last["error"]["message"]
    assert f"Request {reply.headers['x-request-id']} failed" in probe.log
    assert events(http.post("/points", json={"wrong": True}, headers=EVENTS))[-1][0] == "error"


def test_a_pipeline_streams_in_order_with_timings_for_its_stages(http):
    reply = http.post("/spell", json={"texts": ["ccc", "a"]}, headers=EVENTS)
    *items, (kind, timings) = events(reply)
    assert [item for _, item in items] == ["3\n0 ", "1\n0 "]
    assert (kind, list(timings)) == ("timings", ["Probe.lengths", "Probe.stream"])
    assert reply.headers["server-timing"].startswith("Probe.lengths;dur=")


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/stream", '{"name": "a", "fail_at": 0}', 500, "KeyError"),
        ("/lengths", '{"texts": ["bad"]}', 400, "that text is bad"),
        ("/lengths", '{"texts": ["dropped"]}', 500, "Probe.lengths must return one result"),
        ("/lengths", '{"texts": [], "private words": 1}', 400, "extra_forbidden"),
        ("/lengths", '{"texts": "private words"}', 400, "texts"),
        ("/lengths", "{", 400, "JSON"),
        ("/lengths", "[" * 65, 400, "limit of 64"),
        ("/lengths", json.dumps({"texts": ['\\"[{' * 99]}), 200, "396"),
        ("/lengths", " " * 100_001, 413, "max_body_bytes"),
        ("/lengths", iter([b" " * 60_000] * 2), 413, "max_body_bytes"),
    ],
    ids=lambda value: str(value)[:12].replace("<", ""),
)
def test_an_error_has_its_status_and_names_its_cause(http, probe, route, body, status, message):
    reply = http.post(route, content=body, headers={"Content-Type": "application/json"})
    assert (reply.status_code, message in reply.text) == (status, True)
    assert "input_value" not in probe.log


def test_what_a_caller_sends_stays_out_of_headers_labels_and_log_lines(http, probe):
    assert http.post("/work", json={}, headers={"X-Request-ID": "mine-1"}).headers["x-request-id"] == "mine-1"
    reply = http.get("/odd%0Aforged", headers={"X-Request-ID": "a b <c>", "Origin": "http://elsewhere.example"})
    assert reply.headers["x-request-id"].isalnum()
    assert "access-control-allow-origin" not in reply.headers
    eventually(lambda: "mine-1: POST '/work' 200" in probe.log and r"'/odd\nforged' 404" in probe.log)
    assert "forged" not in http.get("/metrics").text


def test_keys_limits_deadlines_and_probes_through_a_servers_life(tmp_path):
    (tmp_path / "loading").touch()
    settings = {"API_KEYS": "one,two", "MAX_WAITING": 1, "TIMEOUT_S": 2, "CORS_ORIGINS": "http://app.example"}
    with (
        servers.bentoml(
            SERVICE,
            ready="/livez",
            LOADING_WHILE=tmp_path / "loading",
            **{f"BENTOBELT_{name}": value for name, value in settings.items()},
        ) as server,
        httpx.Client(base_url=server.url, timeout=60, headers={"Authorization": "Bearer two"}) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        assert httpx.get(f"{server.url}/readyz").status_code == 503
        (tmp_path / "loading").unlink()
        eventually(lambda: httpx.get(f"{server.url}/readyz").status_code == 200)

        for route in ("/work", "/stream", "/spell", "/status", "/metrics", "/schema.json", "/assets/../status"):
            for key in ("", "Bearer three", "Basic one", "Bearer é".encode()):
                assert (
                    http.request(
                        "POST" if route in ("/work", "/stream", "/spell") else "GET",
                        route,
                        headers={"Authorization": key},
                    ).status_code
                    == 401
                )
        with bentoml.SyncHTTPClient(server.url, token="one") as client:
            assert client.lengths(["a"]) == [1]
        asking = {"Origin": "http://app.example", "Access-Control-Request-Method": "POST"}
        assert (
            httpx.options(f"{server.url}/work", headers=asking).headers["access-control-allow-origin"]
            == "http://app.example"
        )

        replies = sorted(pool.map(lambda _: http.post("/wait", json={}), range(4)), key=lambda reply: reply.status_code)
        assert [reply.status_code for reply in replies] == [429, 504, 504, 504]
        assert replies[0].headers["retry-after"] == "1"
        assert 'bentobelt_errors_total{code="queue_full",method="wait",runner="Probe"} 1.0' in http.get("/metrics").text

        assert "RuntimeError" in http.post("/exit", json={}).json()["error"]["message"]
        assert http.post("/work", json={}).status_code == 200
        assert http.post("/die", json={}).status_code in (200, 503)
        eventually(lambda: [http.get(route).status_code for route in ("/livez", "/readyz")] == [503, 503])
        assert http.post("/work", json={}).status_code == 503


def test_sigterm_lets_streams_finish_and_then_cuts_the_rest_with_an_error():
    with (
        servers.bentoml(SERVICE, BENTOBELT_DRAIN_S=5) as server,
        httpx.Client(base_url=server.url, timeout=60, headers=EVENTS) as http,
    ):
        with ThreadPoolExecutor(2) as pool:
            endless = pool.submit(http.post, "/stream", json={"name": "endless"})
            eventually(lambda: report(http)["open"] == 1)
            with http.stream("POST", "/stream", json={"name": "short", "count": 400}) as short:
                server.process.send_signal(signal.SIGTERM)
                short.read()
        assert events(short)[-1] == (None, "short\n399 ")
        assert "stopping" in events(endless.result())[-1][1]["error"]["message"]
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"BENTOBELT_MODEL": "HuggingFaceTB/SmolLM2-135M-Instrcut"}, "SmolLM2-135M-Instrcut"),
        ({"BENTOBELT_MODEL": "/no/such/folder"}, "not a folder"),
        ({"BENTOBELT_MODLE": "x"}, "did you mean BENTOBELT_MODEL"),
        ({"BENTOBELT_DEVICE": "cuda", "CUDA_VISIBLE_DEVICES": ""}, "finds no GPU"),
    ],
)
def test_a_bad_start_ends_with_one_line_and_no_restart(variables, message):
    with servers.bentoml(ready=None, **variables) as server:
        assert server.process.wait(120) == 1
        (line,) = [line for line in server.log.splitlines() if "[INFO]" not in line]
        assert message in line


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_a_tensor_is_sent_whatever_its_dtype(http, dtype):
    assert http.post("/halves", json={"dtype": dtype}).json() == {"halves": [[0.5, 1.5]]}


def test_an_input_that_cannot_be_decoded_gets_a_400(http):
    file = io.BytesIO()
    PIL.Image.effect_noise((64, 48), 50).save(file, "PNG")
    png = file.getvalue()

    def upload(content, kind="image/png"):
        return http.post("/measure", files={"image": ("a.png", content, kind)})

    def bare(content):
        return http.post("/measure_bare", content=content, headers={"Content-Type": "image/png"})

    assert upload(png).json() == bare(png).json() == [64, 48]
    for reply, cause in (
        (upload(b"only words"), "not an image"),
        (bare(b"only words"), "not an image"),
        (upload(png, "image/jpeg"), "not an image of the type"),
        (upload(png, "image/unheard-of"), "UNHEARD-OF"),
        (upload(png[:1000]), "damaged"),
        (http.post("/total", json={"numbers": {"a": 1}}), "cannot be read"),
    ):
        assert (reply.status_code, cause in reply.text) == (400, True), reply.text
