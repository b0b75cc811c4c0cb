"""The three dialects of chat through their own clients, on a tiny model that reasons and writes XML calls."""

import json

import anthropic
import httpx
import openai
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent

from benchmarks import servers
from tests import tiny
from tests.conversation.templates import TEMPLATES
from tests.waiting import eventually

pytestmark = pytest.mark.slow

KEY = "sesame"
CONTEXT = 2048
ASK = [{"role": "user", "content": "Where?"}]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
CLOSED = SCHEMA | {"additionalProperties": False}
FUNCTION = {"type": "function", "name": "weather", "description": "The sky", "parameters": SCHEMA}
TOOL = {"name": "weather", "description": "The sky", "input_schema": SCHEMA}
RAMBLING = {"seed": 1, "logit_bias": {"0": -100}}  # it never ends its turn
BUDGET = RAMBLING | {"thinking_token_budget": 5}
THINKING = {"type": "enabled", "budget_tokens": 5}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tiny.save(tiny.build("llama", max_position_embeddings=CONTEXT), tmp_path_factory.mktemp("agent") / "m")
    template = folder.parent / "template.jinja"
    template.write_text(TEMPLATES["XML parameters after an opened thought"], "utf-8-sig", newline="\r\n")
    with servers.bentoml(BENTOBELT_MODEL=folder, BENTOBELT_CHAT_TEMPLATE=template, BENTOBELT_API_KEYS=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def gpt(served):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def claude(served):
    return anthropic.Anthropic(base_url=served.url, api_key=KEY, max_retries=0, timeout=60)


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, headers={"x-api-key": KEY}, timeout=60) as client:
        yield client


def check_types(kind, *replies):
    """The clients build their objects without validating."""
    adapter = pydantic.TypeAdapter(kind)
    for reply in replies:
        adapter.validate_python(reply.to_dict(warnings=False))


def chat_prompt_length(http, **fields):
    return http.post("/tokenize", json=fields).raise_for_status().json()["count"]


def test_the_log_says_what_was_learned_from_the_template_that_was_set(served):
    assert "reasoning as '<think>...</think>', calls as '<call>\\n<function=NAME>" in served.log


def test_all_three_give_the_same_reasoning_and_text_whole_and_streamed(gpt, claude):
    chat = {"model": "m", "messages": ASK, "max_tokens": 40, "extra_body": BUDGET}
    whole = gpt.chat.completions.create(**chat)
    said = whole.choices[0].message
    expected = (said.reasoning, said.content)
    assert all(expected)
    assert said.reasoning_content == said.reasoning
    assert whole.usage.completion_tokens_details.reasoning_tokens >= 5

    deltas = [chunk.choices[0].delta.to_dict() for chunk in gpt.chat.completions.create(**chat, stream=True)]
    assert tuple("".join(each.get(name, "") for each in deltas) for name in ("reasoning", "content")) == expected

    asked = {"model": "m", "input": "Where?", "max_output_tokens": 40, "extra_body": BUDGET}
    response = gpt.responses.create(**asked)
    events = list(gpt.responses.create(**asked, stream=True))
    check_types(Response, response)
    check_types(ResponseStreamEvent, *events)
    assert (response.output[0].content[0].text, response.output_text) == expected
    assert (response.status, events[-1].type) == ("incomplete", "response.incomplete")
    kinds = ("response.reasoning_text.delta", "response.output_text.delta")
    assert tuple("".join(event.delta for event in events if event.type == kind) for kind in kinds) == expected

    asked = {"model": "m", "messages": ASK, "max_tokens": 40, "thinking": THINKING, "extra_body": RAMBLING}
    with claude.messages.stream(**asked) as stream:
        messages = [claude.messages.create(**asked), stream.get_final_message()]
    check_types(Message, *messages)
    check_types(RawMessageStreamEvent, *claude.messages.create(**asked, stream=True))
    for message in messages:
        assert (message.content[0].thinking, message.content[1].text, message.stop_reason) == (*expected, "max_tokens")


def test_logprobs_are_those_of_the_content_and_usage_can_come_with_every_chunk(gpt):
    options = BUDGET | {"structured_outputs": {"regex": "the name"}}
    chat = {"model": "m", "messages": ASK, "logprobs": True, "extra_body": options}
    choice = gpt.chat.completions.create(**chat).choices[0]
    assert "".join(each.token for each in choice.logprobs.content).strip() == choice.message.content == "the name"
    chunks = list(gpt.chat.completions.create(**chat, stream=True, stream_options={"continuous_usage_stats": True}))
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[0] < counts[-1]


def test_a_loop_with_a_tool_makes_the_same_prompt_in_all_three(gpt, claude, http):
    forced = {"type": "function", "name": "weather"}
    tools = [FUNCTION, {"type": "web_search"}]
    with gpt.responses.stream(model="m", input=ASK, tools=tools, tool_choice=forced, extra_body=BUDGET) as stream:
        first = stream.get_final_response()
    thought, call = first.output
    assert (call.name, json.loads(call.arguments), call.status) == ("weather", {"city": "Oslo"}, "completed")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    second = gpt.responses.create(
        model="m", instructions="Hi", input=[*ASK, *first.output, result], tools=tools, max_output_tokens=1
    )

    tools = [TOOL, {"type": "web_search_20250305", "name": "web_search"}]
    forced = {"type": "tool", "name": "weather"}
    asked = {"model": "m", "tools": tools, "thinking": THINKING}
    with claude.messages.stream(**asked, messages=ASK, tool_choice=forced, max_tokens=32000, extra_body=RAMBLING) as s:
        message = s.get_final_message()
    assert (message.stop_reason, message.content[1].input) == ("tool_use", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": "Rain"}
    history = [*ASK, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    system = [{"type": "text", "text": "x-anthropic-billing-header: cc=1"}, {"type": "text", "text": "Hi"}]
    counted = claude.messages.count_tokens(**asked, system=system, messages=history).input_tokens

    written = {"id": "1", "function": {"name": "weather", "arguments": call.arguments}}
    history = [
        {"role": "developer", "content": "Hi"},
        *ASK,
        {"role": "assistant", "reasoning": thought.content[0].text, "tool_calls": [written]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    function = {name: value for name, value in FUNCTION.items() if name != "type"}
    expected = chat_prompt_length(http, messages=history, tools=[{"type": "function", "function": function}])
    assert second.usage.input_tokens == counted == expected


def test_custom_tools_and_namespaces_come_back_as_they_were_declared(gpt):
    custom = {"type": "custom", "name": "say", "format": {"type": "grammar", "syntax": "regex", "definition": "a|b"}}
    tools = [{"type": "namespace", "name": "voice", "description": "Talk", "tools": [custom]}]
    asked = {"model": "m", "input": "Go", "tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    events = list(gpt.responses.create(**asked, stream=True, extra_body=BUDGET))
    check_types(ResponseStreamEvent, *events)
    call = events[-1].response.output[-1]
    assert (call.type, call.namespace, call.name) == ("custom_tool_call", "voice", "say")
    assert call.input in ("a", "b")


def test_a_schema_holds_the_text_in_both(gpt, claude):
    text = {"format": {"type": "json_schema", "name": "n", "schema": CLOSED}}
    assert gpt.responses.create(model="m", input="Go", text=text, extra_body=BUDGET).output_text == '{"city": "Oslo"}'
    config = {"format": {"type": "json_schema", "schema": CLOSED}}
    message = claude.messages.create(
        model="m", messages=ASK, max_tokens=99, output_config=config, thinking={"type": "disabled"}
    )
    assert ([block.text for block in message.content], message.stop_reason) == (['{"city": "Oslo"}'], "end_turn")


def test_a_last_assistant_message_is_continued_and_a_stop_sequence_is_named(claude, http):
    history = [*ASK, {"role": "assistant", "content": "In"}]
    (letter,) = tiny.backend().encode("z").ids
    message = claude.messages.create(
        model="m", messages=history, max_tokens=9, stop_sequences=["x", "zzz"], extra_body={"logit_bias": {letter: 100}}
    )
    assert (message.stop_reason, message.stop_sequence, message.usage.output_tokens) == ("stop_sequence", "zzz", 3)
    length = message.usage.input_tokens + message.usage.cache_read_input_tokens
    assert length == chat_prompt_length(http, messages=history, continue_final_message=True)


def test_max_tokens_is_a_cap_only_for_messages(claude, gpt):
    long = [{"role": "user", "content": "?" * (CONTEXT - 60)}]
    usage = claude.messages.create(model="m", messages=long, max_tokens=32000, extra_body=RAMBLING).usage
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == CONTEXT
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: \d+ tokens > {CONTEXT - 1} maximum"):
        claude.messages.create(model="m", messages=long * 2, max_tokens=1)
    with pytest.raises(openai.BadRequestError) as refusal:
        gpt.responses.create(model="m", input=long, max_output_tokens=99)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


def test_a_streamed_response_whose_prompt_is_too_long_fails_as_codex_expects(gpt):
    events = list(gpt.responses.create(model="m", input="?" * 2 * CONTEXT, stream=True))
    assert [event.type for event in events] == ["response.created", "response.in_progress", "response.failed"]
    assert (events[-1].response.status, events[-1].response.error.code) == ("failed", "context_length_exceeded")


def test_tools_that_an_item_adds_can_be_called(gpt):
    added = {"type": "additional_tools", "role": "developer", "tools": [FUNCTION | {"parameters": CLOSED}]}
    options = {
        "model": "m",
        "tool_choice": "required",
        "max_output_tokens": 200,
        "extra_body": {"thinking_token_budget": 0},
    }
    for items in ([added, *ASK], [added, *ASK, added]):
        reply = gpt.responses.create(input=items, parallel_tool_calls=False, **options)
        assert [(item.name, json.loads(item.arguments)) for item in reply.output if item.type == "function_call"] == [
            ("weather", {"city": "Oslo"})
        ]


@pytest.mark.parametrize("what", ["an image", "a file"])
def test_an_image_or_a_file_in_a_tools_result_becomes_a_note(http, what):
    def chat(part):
        call = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": [part]}]
        return http.post("/tokenize", json={"messages": ASK + turns}).json()["tokens"]

    def responses(part):
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        items = [*ASK, call, {"type": "function_call_output", "call_id": "1", "output": [part]}]
        return http.post("/v1/responses", json={"input": items, "max_output_tokens": 1}).json()["usage"]["input_tokens"]

    def messages(part):
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [part]}]}
        return http.post("/v1/messages/count_tokens", json={"messages": [*ASK, call, result]}).json()["input_tokens"]

    why = "reads only text" if what == "an image" else "cannot read it"
    note = {"type": "text", "text": f"[The tool returned {what}, which is left out: this model {why}.]"}
    source = {"source": {"type": "base64", "data": "AAAA"}}
    parts = [{"type": kind} | source for kind in ("file", "input_file", "document")]
    if what == "an image":
        url = "data:image/png;base64,AAAA"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}]
        parts.append({"type": "image"} | source)
    for prompt, part in zip((chat, responses, messages), parts, strict=True):
        assert prompt(part) == prompt(note)


def test_the_anthropic_clients_tool_runner_goes_on_without_a_thread(claude):
    @anthropic.beta_tool
    def sky() -> str:
        """Look up."""
        return "Rain"

    runner = claude.beta.messages.tool_runner(model="m", messages=ASK, tools=[sky], max_tokens=3, max_iterations=1)
    assert runner.until_done().usage.output_tokens > 0


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id: this server keeps no conversations"),
        ("responses", {"input": [{"type": "item_reference", "id": "x"}]}, "send each item whole"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "reads only text"),
        ("responses", {"tools": [{"type": "local_shell"}]}, "local_shell"),
        ("responses", {"tools": [FUNCTION | {"stric": True}]}, "tools.0.stric"),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ("responses", {"background": True}, "background"),
        ("responses", {"input": []}, "input is empty"),
        ("messages", {"max_tokens": None}, "max_tokens"),
        ("messages", {"temprature": 1}, "temprature"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "content.0.source"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ("messages", {"tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, route, fields, named):
    least = {"input": "Hi"} if route == "responses" else {"messages": ASK, "max_tokens": 1}
    reply = http.post(f"/v1/{route}", json=least | fields | {"stream": True})
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]
    assert (reply.json().get("type") == "error") == (route == "messages")


def test_a_wrong_key_gets_each_clients_own_error_and_health_needs_none(served, gpt, claude):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="wrong").messages.create(model="m", messages=ASK, max_tokens=1)
    assert refusal.value.body["error"]["type"] == "authentication_error"
    with pytest.raises(openai.AuthenticationError):
        gpt.with_options(api_key="wrong").responses.create(model="m", input="Hi")
    assert httpx.get(f"{served.url}/health").status_code == 200


@pytest.mark.parametrize(
    ("route", "body"), [("responses", {"input": "Hi"}), ("messages", {"messages": ASK, "max_tokens": 32000})]
)
def test_a_client_that_leaves_frees_its_slot(http, route, body):
    def engine():
        return next(row for row in http.get("/status").json() if row["method"] == "step")

    with http.stream("POST", f"/v1/{route}", json=body | RAMBLING | {"stream": True}) as reply:
        assert next(reply.iter_lines()).startswith("event: ")
    eventually(lambda: engine()["running"] == 0)
