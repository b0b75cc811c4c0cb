"""Requests that are refused, and extreme ones that are not."""

import socket

import httpx
import openai
import pytest

from tests.api.asking import ASK, chat, complete
from tests.names import SMOLLM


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
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]}, "image"),
        ({"messages": ASK, "reasoning_effort": "great"}, "reasoning_effort"),
        ({"messages": ASK, "continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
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
