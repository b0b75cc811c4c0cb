"""The OpenAI routes of a real model, through `bentoml serve` and the `openai` client."""

import itertools
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import httpx
import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks import servers
from tests.names import SMOLLM
from tests.waiting import eventually

STORY = "The old ferry left the harbour at dawn, and"
ASK = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Today's weather", "parameters": CITY, "strict": True},
    }
]


def complete(client, prompt=STORY, **options):
    return client.completions.create(model=SMOLLM, prompt=prompt, **{"temperature": 0} | options)


def chat(client, messages=ASK, **options):
    return client.chat.completions.create(
        model=SMOLLM, messages=messages, **{"temperature": 0, "max_completion_tokens": 12} | options
    )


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


def test_a_streamed_chat_is_the_whole_one_in_pieces(client):
    options = {"n": 2, "seed": 1, "temperature": 1, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **options)
    *chunks, last = chat(client, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert [score for each in own if each.logprobs for score in each.logprobs.content] == choice.logprobs.content
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
    for reply in (whole, *chunks, last):
        type(reply).model_validate(reply.to_dict())


def test_logprobs_carry_the_bytes_of_characters_that_span_tokens(client):
    choice = chat(client, logprobs=True, extra_body={"structured_outputs": {"regex": "🦊𝄞"}}).choices[0]
    assert choice.message.content == b"".join(bytes(each.bytes) for each in choice.logprobs.content).decode() == "🦊𝄞"


def test_prompts_may_be_lists_and_token_ids_and_can_be_scored(server, client):
    tokens = httpx.post(f"{server.url}/tokenize", json={"prompt": STORY}).json()["tokens"]
    assert httpx.post(f"{server.url}/detokenize", json={"tokens": tokens}).json() == {"prompt": STORY}
    assert (
        httpx.post(f"{server.url}/tokenize", json={"messages": ASK}).json()["count"] == chat(client).usage.prompt_tokens
    )
    replies = [
        complete(client, prompt, echo=True, logprobs=1, max_tokens=2)
        for prompt in (STORY, tokens, ["x", STORY], [[5], tokens])
    ]
    assert len({reply.choices[-1].model_dump_json(exclude={"index"}) for reply in replies}) == 1
    choice = replies[0].choices[0]
    assert [
        choice.text[at:][: len(token)]
        for at, token in zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True)
    ] == choice.logprobs.tokens
    scored = complete(client, echo=True, logprobs=1, max_tokens=0).choices[0]
    assert (scored.text, scored.logprobs.token_logprobs) == (STORY, [None, *choice.logprobs.token_logprobs[1:-2]])


def test_a_stop_string_across_tokens_never_shows(client):
    full = complete(client, max_tokens=16).choices[0].text
    stop = full[14:27]
    chunks = list(complete(client, max_tokens=16, stop=["unsaid", stop], stream=True))
    assert ("".join(each.choices[0].text for each in chunks), chunks[-1].choices[0].finish_reason) == (
        full[: full.index(stop)],
        "stop",
    )


def test_parts_and_the_developer_role_are_the_plain_forms(client):
    plain = [{"role": "system", "content": "Be brief."}, *ASK]
    other = [
        {"role": role, "content": [{"type": "text", "text": each["content"]}]}
        for role, each in zip(("developer", "user"), plain, strict=True)
    ]
    assert chat(client, plain).choices == chat(client, other).choices


def test_the_clients_parse_helper_works(client):
    class Weather(pydantic.BaseModel):
        sky: Literal["clear", "cloudy"]
        dry: bool

    assert isinstance(
        client.chat.completions.parse(model=SMOLLM, messages=ASK, response_format=Weather).choices[0].message.parsed,
        Weather,
    )
    closed = chat(client, response_format={"type": "json_object"}, extra_body={"close_json": True}).choices[0]
    assert (type(json.loads(closed.message.content)), closed.finish_reason) == (dict, "stop")


def test_a_streamed_tool_call_is_the_whole_one_and_its_result_can_be_sent_back(client):
    options = {
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_completion_tokens": 60,
        "temperature": 0,
    }
    with client.chat.completions.stream(model=SMOLLM, messages=ASK, **options) as stream:
        choice = stream.get_final_completion().choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, list(call.function.parsed_arguments)) == ("tool_calls", ["city"])
    assert call.function.arguments == chat(client, **options).choices[0].message.tool_calls[0].function.arguments
    assert chat(
        client, [*ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "snow"}], tools=TOOLS
    ).usage.completion_tokens


def test_the_runners_own_route_streams_from_the_same_engine(server, client):
    reply = httpx.post(f"{server.url}/generate", json={"prompt": ASK[0]["content"], "max_tokens": 12, "temperature": 0})
    assert reply.text == chat(client).choices[0].message.content
    assert client.models.retrieve(SMOLLM) == client.models.list().data[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": ["fine", ""]}, "empty"),
        ({"prompt": "cat " * 9000}, "context is 8192"),
        ({"prompt": "cat " * 10**6}, "characters"),
        ({"max_tokens": 8192}, "context is 8192"),
        ({"prompt": [5, 49152]}, "vocabulary"),
        ({"prompt": [-1]}, "vocabulary"),
        ({"prompt": ["a"] * 9, "n": 128}, "1024"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"temperature": -1}, "temperature"),
        ({"n": 129}, "128"),
        ({"stop": ["a"] * 33}, "32"),
        ({"stop": ""}, "stop"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
        ({"suffix": "x"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"structured_outputs": {"regex": "(a"}}, "regex"),
        ({"structured_outputs": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"close_json": True}, "close_json"),
        ({"prompt": "cat " * 2000, "n": 128, "echo": True, "logprobs": 20}, "limit of 1048576 echoed tokens"),
        ({"prompt": ["cat " * 2000] * 8, "n": 128, "echo": True}, "limit of 1048576 echoed tokens"),
        ({"prompt": [[]] * 2**17}, "arrays and objects"),
        ({"prompt": [1] * 2**20}, "values"),
        ({"structured_outputs": {"json": "[" * 5000}}, "recursion"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias is over the limit of 1024"),
        (dict.fromkeys(map(str, range(99)), 1), "limit of 64"),
        ({"messages": [{"role": "user", "content": [1] * 10**6}]}, "content"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "content"),
        ({"messages": ASK, "reasoning_effort": "high"}, "reasoning_effort"),
        ({"messages": ASK, "tool_choice": "required"}, "tool_choice"),
        ({"messages": ASK, "top_logprobs": 2}, "logprobs"),
        ({"messages": ASK, "chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_a_400_that_names_the_cause_before_any_stream(server, body, named, stream):
    route, base = ("chat/completions", {}) if "messages" in body else ("completions", {"prompt": "a"})
    reply = httpx.post(f"{server.url}/v1/{route}", json=base | body | {"stream": stream}, timeout=60)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


def test_extreme_but_valid_settings_are_served_and_an_unknown_model_is_not(client):
    greedy = complete(client, max_tokens=4).choices
    for options in (
        {"temperature": 1e-40},
        {"temperature": 1, "top_p": 0},
        {"temperature": 2, "extra_body": {"min_p": 1, "top_k": 2**40}},
    ):
        assert complete(client, max_tokens=4, **options).choices == greedy
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        client.completions.create(model="another", prompt="a")


def test_a_remote_ref_is_never_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        with pytest.raises(openai.BadRequestError):
            chat(client, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}})
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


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
