import json

import jsonschema
import pytest

import bentobelt
from bentobelt.generation.options import ChatOptions
from bentobelt.generation.validation import parse
from tests import tiny


def template(calls):
    return (
        "{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.tool_calls %}"
        + calls
        + "{% else %}{{ m.content }}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


CALL = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
EACH = "{% for c in m.tool_calls %}"
TEMPLATES = {  # each with the start of a call
    "no tools": (tiny.CHATML, "<tool_call>"),
    "tags": (template(EACH + "{{ '\n' if not loop.first }}<call>\n" + CALL + "\n</call>{% endfor %}"), "<call>"),
    "special token": (
        template("[TOOL_CALLS] [" + EACH + CALL + "{{ ', ' if not loop.last }}{% endfor %}]"),
        "[TOOL_CALLS]",
    ),
    "bare": (template("{% set c = m.tool_calls[0] %}" + CALL.replace('"arguments"', '"parameters"')), '{"name": "'),
    "not json": (
        template(EACH + "<f={{ c.function.name }}>{{ c.function.arguments.values() | join }}{% endfor %}"),
        "<tool_call>",
    ),
}
SCHEMAS = {
    "paint": {
        "type": "object",
        "properties": {"colour": {"enum": ["red", '}"']}},
        "required": ["colour"],
        "additionalProperties": False,
    },
    "paint_all": {
        "type": "object",
        "properties": {"coats": {"$ref": "#/$defs/n"}},
        "required": ["coats"],
        "additionalProperties": False,
        "$defs": {"n": {"enum": [1, [2]]}},
    },
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
ASK = [{"role": "user", "content": "Paint it"}]


# Each template loads a model, so the quick tests take only one.
TEMPLATE_NAMES = [name if name == "tags" else pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES]


@pytest.fixture(scope="module", params=TEMPLATE_NAMES)
def model(request, tmp_path_factory):
    text, trigger = TEMPLATES[request.param]
    with bentobelt.LLM(
        tiny.save(tiny.build("llama", max_position_embeddings=2048), tmp_path_factory.mktemp("tools"), text)
    ) as llm:
        assert llm._prompter.template.syntax.trigger == trigger
        yield llm


def chat(model, **options):
    return model.chat(ASK, **{"tools": TOOLS, "n": 12, "seed": 0, "max_tokens": 900, "progress": False} | options)


def test_required_calls_are_held_to_their_schemas(model):
    results = chat(model, tool_choice="required")
    calls = [call["function"] for result in results for call in result.tool_calls]
    assert {(result.finish_reason, result.text) for result in results} == {("tool_calls", "")}
    assert {call["name"] for call in calls} == set(SCHEMAS)
    assert (len(calls) > len(results)) == (model._prompter.template.syntax.between is not None)
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), SCHEMAS[call["name"]])


def test_a_named_tool_is_called_once_and_none_calls_nothing(model):
    named = chat(model, tool_choice={"type": "function", "function": {"name": "paint"}})
    assert {tuple(call["function"]["name"] for call in result.tool_calls) for result in named} == {("paint",)}
    assert {len(result.tool_calls) for result in chat(model, tool_choice="required", parallel_tool_calls=False)} == {1}
    assert not any(result.tool_calls for result in chat(model, tool_choice="none", max_tokens=20))


def test_arguments_cut_by_a_stop_string_are_not_called_whole(model):
    results = chat(model, tool_choice={"type": "function", "function": {"name": "paint"}}, stop="our")
    assert {result.finish_reason for result in results} == {"stop"}


def test_auto_allows_prose_and_holds_a_call_once_it_begins(model):
    prompter, syntax = model._prompter, model._prompter.template.syntax
    options = parse(ChatOptions, {"messages": ASK, "tools": TOOLS})

    def accepts(text):
        matcher = prompter.chat_requests(options)[0].guide.matcher
        return matcher.consume_tokens(prompter.encode(text)) and matcher.is_accepting()

    assert accepts("No need.\n<b>")
    assert accepts(syntax.write([("paint", {"colour": "red"})]))
    assert accepts("Very well. " + syntax.write([("paint", {"colour": "red"})]))
    assert not accepts(syntax.write([("paint", {"colour": "blue"})]))
    assert not accepts("Very well. " + syntax.write([("erase", {})]))


def test_auto_with_a_response_format_gives_a_call_or_that_json(model):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["<tool_call>", "<call>"]}}}
    results = chat(model, response_format=shape, n=32)
    assert {result.text or result.finish_reason for result in results} == {"tool_calls", '"<tool_call>"', '"<call>"'}


def test_tools_and_their_results_reach_the_prompt(model):
    call = {"id": "c1", "type": "function", "function": {"name": "paint", "arguments": '{"colour": "red"}'}}
    messages = [
        *ASK,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "it is dry"},
    ]
    options = parse(ChatOptions, {"messages": messages, "tools": TOOLS})
    prompt = model._prompter.template.render(options)
    assert all(part in prompt for part in ("paint_all", '{"colour": "red"}', "it is dry"))
