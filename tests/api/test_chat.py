"""/v1/chat/completions on a real model."""

import json
from typing import Literal

import httpx
import pydantic

from tests.api.asking import ASK, chat
from tests.names import SMOLLM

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
