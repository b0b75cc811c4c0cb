"""A service that was written for BentoML, under its decorator and, from a built Bento, under ours."""

import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bentoml
import httpx
import numpy as np
import PIL.Image
import pytest
import websockets
from websockets.sync.client import connect

from benchmarks import servers
from tests.serving.probing import EVENTS
from tests.waiting import eventually

pytestmark = pytest.mark.slow

KEY = {"x-api-key": "secret"}
SAVE_MODEL = """
import bentoml, pathlib
with bentoml.models.create("factor") as model:
    pathlib.Path(model.path_of("factor.txt")).write_text("3")
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("beside_bentoml")
    (folder / "project").mkdir()
    shutil.copy(Path(__file__).with_name("bentoml_services.py"), folder / "project/service.py")
    variables = os.environ | {"BENTOML_HOME": str(folder), "DECORATOR": "bentobelt"}
    (folder / "project/bentofile.yaml").write_text("service: service:Shop")
    for command in (["-c", SAVE_MODEL], ["-m", "bentoml", "build", "--version", "one"]):
        subprocess.run([sys.executable, *command], cwd=folder / "project", env=variables, check=True)
    return folder


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def both(home, request):
    with contextlib.ExitStack() as stack:
        variables = {"DECORATOR": "bentobelt", "BENTOBELT_API_KEYS": "secret", "BENTOBELT_REPLICAS": request.param}
        ours = servers.bentoml("shop:one", cwd=home, BENTOML_HOME=home, **variables)
        unchanged = servers.bentoml("service:Shop", cwd=home / "project", BENTOML_HOME=home, DECORATOR="bentoml")
        yield stack.enter_context(unchanged), stack.enter_context(ours)


@pytest.fixture(scope="module")
def ours(both):
    with httpx.Client(base_url=both[1].url, headers=KEY, timeout=60) as session:
        yield session


def through_the_client(server):
    image = server.log_file.with_name("gradient.png")
    PIL.Image.linear_gradient("L").save(image)
    with bentoml.SyncHTTPClient(server.url, token="secret") as client:
        with ThreadPoolExecutor(6) as pool:
            shouted = list(pool.map(lambda count: client.shout(["a" * count, "b"]), range(6)))
        return [
            shouted,
            client.order(item="tea", count=4),
            client.greet(),
            np.array(PIL.Image.open(client.shrink(image))).tolist(),
            "".join(client.spell("ab")),
            "".join(client.count(2)),
            client.report([1, 2]),
            client.relay(100),
        ]


def test_bentomls_client_gets_the_same_replies(both):
    unchanged, changed = map(through_the_client, both)
    assert changed == unchanged
    assert changed[-4:] == ["data: a\n\ndata: b\n\n", "N0N1", [3, 6], "[[["]


@pytest.mark.parametrize(
    ("verb", "route", "body", "status"),
    [
        ("POST", "/v1/orders", {"item": "tea", "count": -1}, 400),
        ("POST", "/v1/orders", {"item": "tea", "count": 0}, 500),
        ("POST", "/v1/orders", {"count": "many"}, 400),
        ("POST", "/greet", {"name": "Ada", "unknown": 1}, 201),
        ("POST", "/spell", {"word": "ab"}, 200),
        ("GET", "/health", None, 200),
        ("GET", "/readyz", None, 200),
    ],
)
def test_statuses_headers_and_bodies_are_the_same(both, verb, route, body, status):
    headers = KEY | EVENTS | {"x-mark": "1"}
    replies = [httpx.request(verb, server.url + route, json=body, headers=headers) for server in both]
    unchanged, changed = [(each.status_code, each.text, each.headers.get("x-seen")) for each in replies]
    assert changed == unchanged
    assert changed[0] == status


def test_the_schemas_are_the_same(both, ours):
    assert ours.get("/schema.json").json()["routes"] == both[0].get("/schema.json")["routes"]
    assert ours.get("/docs.json").json()["paths"] == both[0].get("/docs.json")["paths"]


def test_a_task_is_submitted_and_fetched(ours):
    task = {"task_id": ours.post("/report/submit", json={"numbers": [2]}).json()["task_id"]}
    eventually(lambda: ours.get("/report/status", params=task).json()["status"] != "in_progress")
    assert ours.get("/report/get", params=task).json() == [6]


def test_a_method_on_the_only_thread_can_call_another(ours):
    assert ours.post("/own", json={}).json() == ["OWN"]


def test_the_users_routes_and_websockets_win_and_are_behind_the_keys(both):
    url = both[1].url
    assert [httpx.get(url + route).status_code for route in ("/health", "/live", "/status")] == [401, 200, 401]
    with connect(url.replace("http", "ws") + "/echo", additional_headers=KEY) as socket:
        socket.send("there")
        assert socket.recv() == "hello there"
    with pytest.raises(websockets.InvalidStatus, match="403"):
        connect(url.replace("http", "ws") + "/echo")


def test_bentomls_cors_covers_the_preflight_and_our_refusals(both):
    url = both[1].url + "/greet"
    origin = {"origin": "http://a.test"}
    replies = [
        httpx.options(url, headers=origin | {"access-control-request-method": "POST"}),
        httpx.post(url, json={}, headers=origin),
        httpx.post(url, json={}, headers=origin | KEY),
    ]
    told = [(each.status_code, each.headers["access-control-allow-origin"]) for each in replies]
    assert told == [(status, "http://a.test") for status in (200, 401, 201)]


def test_our_metrics_are_beside_bentomls(ours):
    ours.post("/shout", json={"texts": ["a"]})
    text = ours.get("/metrics").text
    for name in ("bentoml_service_request_total", "bentobelt_batch_size_count", 'bentobelt_healthy{method="shout"'):
        assert name in text


def test_the_bento_includes_bentobelt_and_needs_no_torch(home, both):
    bento = home / "bentos/shop/one"
    assert (bento / "src/bentobelt/serving/live/index.html").exists()
    requirements = (bento / "env/python/requirements.txt").read_text().split()
    assert {"fastapi", "httptools>=0.6"} <= set(requirements)
    family = servers.psutil.Process(both[1].process.pid).children(recursive=True)
    assert not [each.path for process in family for each in process.memory_maps() if "libtorch" in each.path]


def test_the_shutdown_hook_runs_in_each_worker(both, ours):
    workers = len({row["replica"] for row in ours.get("/status").json()})
    both[1].process.terminate()
    assert both[1].process.wait(60) == 0
    assert both[1].log.count("the shop has closed") == workers
