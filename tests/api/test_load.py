"""Many callers at once, and callers who leave."""

import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import servers
from tests.api.asking import STORY, complete
from tests.names import SMOLLM
from tests.waiting import eventually


def metric(server, name, **labels):
    samples = (
        each
        for family in text_string_to_metric_families(httpx.get(f"{server.url}/metrics").text)
        for each in family.samples
    )
    return sum(
        each.value for each in samples if each.name == f"bentobelt_{name}" and each.labels | labels == each.labels
    )


def test_sixteen_streams_all_advance_before_any_ends(server, client):
    order, ready = itertools.count(), threading.Barrier(16)

    def user(number):
        ready.wait()
        stream = complete(client, f"{number}. {STORY}", stream=True, max_tokens=96, extra_body={"ignore_eos": True})
        return [next(order) for _ in stream]

    def shared_steps():
        return metric(server, "batch_size_count", method="step") - metric(
            server, "batch_size_bucket", method="step", le="8.0"
        )

    before = shared_steps()
    with ThreadPoolExecutor(16) as pool:
        streams = list(pool.map(user, range(16)))
    assert max(stream[1] for stream in streams) < min(stream[-1] for stream in streams)
    assert shared_steps() > before
    for name in ("queue_seconds_count", "first_token_seconds_count", "token_gap_seconds_count", "output_tokens_total"):
        assert metric(server, name, runner=SMOLLM) >= 16
    assert STORY not in server.log


def test_a_seeded_answer_is_bit_equal_alone_under_load_and_from_the_cache(client):
    def answer(salt):
        reply = complete(
            client, STORY * 7, temperature=0.9, seed=5, logprobs=3, max_tokens=16, extra_body={"cache_salt": salt}
        )
        return reply.choices, reply.usage.prompt_tokens_details.cached_tokens > 0

    alone, _ = answer("a")
    with ThreadPoolExecutor(8) as pool:
        for index in range(6):
            pool.submit(complete, client, f"{index} " * 9 * index + "go", max_tokens=20)
        assert list(pool.map(answer, "ab")) == [(alone, True), (alone, False)]


def hold(server, **fields):
    """A request that runs for as long as its socket is open."""
    body = json.dumps({"prompt": "a", "max_tokens": 8000, "ignore_eos": True, **fields})
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slots_and_blocks(server, stream):
    with hold(server, stream=stream, n=2):
        eventually(lambda: server.engine()["running"] == 2)
    eventually(lambda: (server.engine()["running"], server.engine()["cache_use"]) == (0, 0))


@pytest.mark.slow
def test_a_full_queue_gives_429_to_the_caller_who_filled_it():
    with (
        servers.bentoml(BENTOBELT_MAX_RUNNING=1, BENTOBELT_MAX_WAITING=2, BENTOBELT_KV_CACHE_TOKENS=8064) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        with hold(server, user="greedy"):
            eventually(lambda: server.engine()["running"])
            flood = [
                pool.submit(lambda: list(complete(client, user="greedy", max_tokens=1, stream=True))) for _ in range(2)
            ]
            eventually(lambda: server.engine()["waiting"]["slots"] == 2)
            with pytest.raises(openai.RateLimitError) as caught:
                complete(client, user="greedy", stream=True)
            assert caught.value.response.headers["retry-after"] == "1"
            with pytest.raises(openai.BadRequestError, match="8064"):
                complete(client, max_tokens=8100)
            other = pool.submit(complete, client, user="other", max_tokens=1)
            eventually(lambda: any(each.done() for each in flood))
        assert other.result().choices
        assert sorted(isinstance(each.exception(), openai.RateLimitError) for each in flood) == [False, True]
