import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import bentobelt
from benchmarks.servers import free_port
from tests.serving.probing import EVENTS, SERVICE, events
from tests.waiting import eventually

pytestmark = pytest.mark.slow

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def http():
    from ray import serve

    port = free_port()
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=100 * 2**20)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(bentobelt.ray_app({"service": SERVICE, "num_replicas": "2", "num_cpus": "0.5"}))
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as session:
            yield session
    finally:
        serve.shutdown()
        ray.shutdown()


def reports(http):
    """One from each replica that is up."""
    replies = [http.post("/report", json={}) for _ in range(24)]
    return {reply.json()["pid"]: reply.json() for reply in replies if reply.is_success}


def test_streams_are_cancelled_in_the_replica_when_their_client_leaves(http):
    assert events(http.post("/stream", json={"name": "a", "count": 2}, headers=EVENTS)) == [
        (None, "a\n0 "),
        (None, "a\n1 "),
    ]
    with http.stream("POST", "/stream", json={"name": "a"}):
        eventually(lambda: sorted(each["open"] for each in reports(http).values()) == [0, 1])
    eventually(lambda: [each["open"] for each in reports(http).values()] == [0, 0])


def test_a_replica_killed_under_load_is_replaced_and_no_answer_is_wrong(http):
    def call(number):
        if number == 60:
            os.kill(victim, signal.SIGKILL)
        try:
            reply = http.post("/stream", json={"name": str(number), "count": 10})
        except httpx.TransportError:
            return False
        assert not reply.is_success or reply.text == "".join(f"{number}\n{index} " for index in range(10))
        return reply.is_success

    victim, _ = eventually(lambda: len(found := reports(http)) == 2 and found)
    with ThreadPoolExecutor(8) as pool:
        answered = list(pool.map(call, range(200)))
    assert all(answered[-50:])
    assert victim not in eventually(lambda: len(found := reports(http)) == 2 and found)
