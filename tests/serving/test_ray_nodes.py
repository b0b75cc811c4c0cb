"""A language model on two Ray nodes, which are both on this machine."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import bentobelt
from benchmarks.servers import free_port
from tests.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

ray = pytest.importorskip("ray")
NODE = {"num_cpus": 1, "object_store_memory": 100 * 2**20, "node_ip_address": "127.0.0.1"}


@pytest.fixture
def cluster(monkeypatch):
    from ray.cluster_utils import Cluster

    monkeypatch.setenv("RAY_SERVE_PROXY_PREFER_LOCAL_NODE_ROUTING", "0")
    nodes = Cluster(initialize_head=True, head_node_args=NODE | {"include_dashboard": False})
    try:
        yield nodes
    finally:
        ray.serve.shutdown()
        ray.shutdown()
        nodes.shutdown()


def test_a_node_killed_under_load_fails_only_its_own_requests_and_a_change_is_refused(cluster, tiny, monkeypatch):
    from ray import serve

    def answer(seed):
        body = {"prompt": "the", "max_tokens": 30, "seed": seed % 8, "ignore_eos": True}
        return http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]

    def outcome(number):
        if number == 100:
            cluster.remove_node(second, allow_graceful=False)
        try:
            return "right" if answer(number) == expected[number % 8] else "wrong"
        except httpx.HTTPError:
            return "failed"

    def replicas():
        return len({http.get("/status/models").json().get("run") for _ in range(24)} - {None})

    monkeypatch.setenv("BENTOBELT_MODEL", str(tiny))
    monkeypatch.setenv("BENTOBELT_ADMIN_KEY", "admin")
    second = cluster.add_node(**NODE)
    ray.init(cluster.address, _node_ip_address="127.0.0.1")
    port = free_port()
    serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
    serve.run(bentobelt.ray_app({"num_replicas": 2, "num_cpus": 1}))
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as http, ThreadPoolExecutor(8) as pool:
        eventually(lambda: replicas() == 2)
        refusal = http.post("/admin/unload", json={"name": "tiny"}, headers={"x-api-key": "admin"})
        assert (refusal.status_code, "deploy again" in refusal.text) == (400, True)
        expected = [answer(seed) for seed in range(8)]
        outcomes = list(pool.map(outcome, range(400)))
        print(Counter(outcomes))
        assert "wrong" not in outcomes
        assert outcomes[-100:] == ["right"] * 100
        cluster.add_node(**NODE)
        eventually(lambda: replicas() == 2)
