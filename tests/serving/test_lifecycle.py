"""A server's start, life and end, through `bentoml serve`."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import bentoml
import httpx
import pytest

from benchmarks import servers
from tests.serving.probing import EVENTS, SERVICE, events, report
from tests.waiting import eventually

pytestmark = pytest.mark.slow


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

        guarded = {
            "POST": ("/work", "/stream", "/spell"),
            "GET": ("/status", "/metrics", "/schema.json", "/assets/../status"),
        }
        for verb, routes in guarded.items():
            for route, key in itertools.product(routes, ("", "Bearer three", "Basic one", "Bearer é".encode())):
                assert http.request(verb, route, headers={"Authorization": key}).status_code == 401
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
