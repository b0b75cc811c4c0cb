"""Calls in each syntax: learned, held to their schemas, and read."""

import json
import random

import jsonschema
import pytest

import bentobelt
from tests.conversation.templates import GENERIC, RAW, TEMPLATES, prompter
from tests.conversation.turns import calling, calls_of, prompt, recite, record, script, tool, wander

TEXT = {"type": "string"}
PLACE = record(["city"], city={"type": "string", "maxLength": 9}, hilly={"type": "boolean"})
SCHEMAS = {
    "trip": record(
        ["note", "days"],
        note=TEXT,
        days={"type": "integer", "minimum": 1, "maximum": 30},
        stops={"type": "array", "items": {"$ref": "#/$defs/place"}, "maxItems": 2},
        code={"anyOf": [{"type": "string", "pattern": "^[0-9]{3}$"}, {"type": "null"}]},
    )
    | {"$defs": {"place": PLACE | {"additionalProperties": False}}},
    "trip_end": record(),
    "mixed": record(
        mode={"enum": ["on", "1", 2, None, True]},
        size={"anyOf": [{"type": "integer", "maximum": 5}, TEXT]},
        tags={"anyOf": [{"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 1}, TEXT]},
    ),
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
TRIP = {
    "note": 'a "b"\n  <i> \\ é🦊 {[',
    "days": 3,
    "stops": [{"city": "Oslo", "hilly": True}, {"city": "it's"}],
    "code": "007",
}
WEATHER = [tool("weather", record(city=TEXT))]
OSLO = ("weather", {"city": "Oslo"})
ONE_CALL_A_TURN = ["bare JSON", "channels"]


@pytest.fixture(params=TEMPLATES)
def name(request):
    return request.param


def says(name, turn, **fields):
    model = prompter(name)
    return recite(model, script(model, turn, tools=fields["tools"]), **fields)


def test_the_syntax_is_the_templates_own_wherever_it_has_one(name):
    said = prompter(name).chat.template.describe()
    assert ("generic syntax, since the template writes no calls" in said) == (name in GENERIC)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_that_the_template_writes_is_read_back(name, choice):
    for call in [("trip", TRIP), ("trip_end", {}), ("mixed", {"mode": "1", "size": "77", "tags": ["a"]})]:
        result = says(name, calling(call), tools=TOOLS, tool_choice=choice)
        assert (calls_of(result), result.text, result.finish_reason) == ([call], "", "tool_calls")


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name not in ONE_CALL_A_TURN])
def test_parallel_calls_are_read_unless_they_are_switched_off(name):
    calls = [("trip", TRIP), ("trip_end", {}), ("trip", {"note": "", "days": 1})]
    assert calls_of(says(name, calling(*calls), tools=TOOLS)) == calls
    assert calls_of(says(name, calling(*calls), tools=TOOLS, parallel_tool_calls=False)) == calls[:1]


@pytest.mark.parametrize("name", ["no tools", "JSON in tags", "keys and values in markers", "Python calls"])
def test_text_may_come_before_a_call(name):
    result = says(name, calling(OSLO, content="Let me look."), tools=WEATHER)
    assert (result.text, calls_of(result)) == ("Let me look.", [OSLO])


@pytest.mark.parametrize(
    "call", [("trip", TRIP | {"days": 31}), ("trip", {"note": "x"}), ("trip", TRIP | {"more": 1}), ("erase", {})]
)
def test_a_call_that_breaks_its_schema_cannot_be_written(name, call):
    assert says(name, calling(call), tools=TOOLS, tool_choice="required") is None


def test_whatever_the_grammar_allows_is_read_as_valid_calls(name):
    whole = 0
    for seed in range(12):
        result = wander(prompter(name), random.Random(seed), tools=TOOLS, tool_choice="required", max_tokens=600)
        if result.finish_reason != "length":
            assert (result.finish_reason, result.text) == ("tool_calls", "")
            whole += 1
            for called, arguments in calls_of(result):
                jsonschema.validate(arguments, SCHEMAS[called])
    assert whole >= 6


def test_with_a_format_the_answer_is_a_call_or_that_json(name):
    asked = {"tools": WEATHER, "response_format": {"type": "json_schema", "json_schema": {"schema": record(name=TEXT)}}}
    assert calls_of(says(name, calling(OSLO), **asked)) == [OSLO]
    result = says(name, {"role": "assistant", "content": '{"name": "weather"}'}, **asked)
    assert (result.text, result.tool_calls, result.finish_reason) == ('{"name": "weather"}', [], "stop")
    assert says(name, {"role": "assistant", "content": "Fine."}, **asked) is None


def test_a_call_that_is_cut_short_is_not_called_whole_and_leaks_no_marker(name):
    whole = says(name, calling(OSLO), tools=WEATHER, tool_choice="required")
    for limit in range(len(whole.tokens)):
        result = says(name, calling(OSLO), tools=WEATHER, tool_choice="required", max_tokens=limit)
        assert (result.finish_reason, result.text) == ("length", "")
        assert all('{"city": "Oslo"}'.startswith(call["function"]["arguments"]) for call in result.tool_calls)
    assert says(name, calling(OSLO), tools=WEATHER, stop="sl").finish_reason == "stop"


@pytest.mark.parametrize(
    ("schema", "fits", "misfits"),
    [
        ({"minLength": 2, "maxLength": 4096}, ["<b>é</b> " * 200, "\n\n"], ["", "a", "a" * 4097]),
        ({"pattern": "ship", "maxLength": 300}, ["é " * 99 + "ships"], ["boat", "ship" * 76]),
        ({"pattern": "b"}, ["<b>a</b>"], ["a"]),
        ({"format": "date"}, ["2024-02-29"], ["2023-02-29"]),
    ],
)
def test_a_raw_string_is_held_to_its_schema(schema, fits, misfits):
    tools = [tool("write", record(text=TEXT | schema, more=TEXT), strict=True)]
    for text in fits + misfits:
        call = ("write", {"text": text, "more": "ship"})
        result = says("XML parameters after an opened thought", calling(call), tools=tools, tool_choice="required")
        assert (result and calls_of(result)) == ([call] if text in fits else None)


def test_what_a_template_wraps_an_awkward_string_in_is_taken_off_again():
    wrapped = "{{ '<![CDATA[' ~ value ~ ']]>' if value is string and '<' in value else value }}"
    name = TEMPLATES["keys and values in markers"].replace(RAW, wrapped)
    for call in (OSLO, ("weather", {"city": "a < b"})):
        assert calls_of(says(name, calling(call), tools=WEATHER)) == [call]


def test_a_named_or_allowed_tool_is_the_only_one_that_can_be_called():
    named = {"type": "function", "function": {"name": "trip_end"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named]}}
    for choice in (named, allowed):
        assert says("JSON in tags", calling(("trip", TRIP)), tools=TOOLS, tool_choice=choice) is None
        assert says("JSON in tags", calling(("trip_end", {})), tools=TOOLS, tool_choice=choice).tool_calls


def test_in_the_generic_syntax_a_call_may_lack_its_opening_tag():
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    assert calls_of(recite(prompter("no tools"), call, tools=WEATHER)) == [OSLO]
    other = call.replace("weather", "Ann")
    assert recite(prompter("no tools"), other, tools=WEATHER).text == other


def test_in_the_generic_syntax_a_repeated_call_or_more_talk_ends_the_turn():
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    for rest in (f"\n{call}" * 9, "\nThe result is" + " rain" * 99):
        result = recite(prompter("no tools"), call + rest, tools=WEATHER, tool_choice="required")
        assert (calls_of(result), result.text, result.finish_reason) == ([OSLO], "", "tool_calls")
        assert len(result.tokens) <= 2 * len(call)


@pytest.mark.parametrize("name", ["JSON in tags", "keys and values in markers", "a marker for quotes"])
@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "string", "format": "path"}, "path"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "pattern": "(?=a)b"}, "look"),
        ({"$ref": "http://127.0.0.1:9/schema.json"}, "127.0.0.1"),
        ({"type": "str"}, "str"),
        ({"type": "object", "required": True}, "required"),
        ({"not": TEXT}, "not"),
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema_and_the_rest_is_still_enforced(name, schema, named):
    parameters = record(["days"], days={"type": "integer", "maximum": 5}, odd=schema)
    loose = {"tools": [tool("trip", parameters)], "tool_choice": "required"}
    assert calls_of(says(name, calling(("trip", {"days": 5})), **loose)) == [("trip", {"days": 5})]
    assert says(name, calling(("trip", {"days": 6})), **loose) is None
    with pytest.raises(bentobelt.InvalidRequest, match=f"strict tool trip: .*{named}"):
        prompt(prompter(name), tools=[tool("trip", parameters, strict=True)])


def test_prose_may_start_like_a_call_that_has_no_tag():
    prose = 'See {"name": "Ann"} and {"name": "weather"}.'
    call = ' {"name": "weather", "parameters": {"city": "Oslo"}}'
    result = recite(prompter("bare JSON"), prose + call, tools=WEATHER)
    assert (result.text, calls_of(result)) == (prose, [OSLO])
    assert recite(prompter("bare JSON"), prose + call.replace("city", "town"), tools=WEATHER) is None


def test_tools_that_are_too_large_together_are_still_served():
    schemas = [record(word={"enum": [f"{index}-{each}" * 60 for each in range(20)]}) for index in range(60)]
    tools = [tool(f"t{index}", schema) for index, schema in enumerate(schemas)]
    model = prompter(TEMPLATES["JSON in tags"].replace("tools | tojson", "tools[0].function.description"))
    assert len(json.dumps(tools)) > 2**18
    result = recite(model, '<call>\n{"name": "t7", "arguments": {"word": "x"}}\n</call>', tools=tools)
    assert calls_of(result) == [("t7", {"word": "x"})]
