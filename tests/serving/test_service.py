"""Native routes behind the gate, on one `bentoml serve`."""

import contextlib
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import bentoml
import httpx
import numpy as np
import PIL.Image
import pytest

from benchmarks import servers
from tests.serving.probing import EVENTS, SERVICE, events, report
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def probe():
    with servers.bentoml(SERVICE, BENTOBELT_MAX_BODY_BYTES=100_000) as server:
        yield server


@pytest.fixture
def http(probe):
    with httpx.Client(base_url=probe.url, timeout=60) as session:
        yield session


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
