import json
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

import bentobelt
from bentobelt import InvalidRequest
from bentobelt.generation.options import TextOptions
from bentobelt.generation.validation import parse
from tests import tiny as models
from tests.cases import sampled


def random_schema(chance, depth=0):
    low = chance.randint(0, 3)
    simple = [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": -low, "exclusiveMaximum": 50 * low + 1},
        {"type": "integer", "minimum": 1, "maximum": 100, "multipleOf": low + 2},
        {"type": "number", "minimum": low, "maximum": low + 0.5},
        {"type": "string", "minLength": low, "maxLength": low + 4},
        {"type": "string"},
        {"type": "string", "pattern": "^[a-c]+@[0-9]{2}$"},
        {"type": "string", "format": "date"},
        {"enum": ['a "b"', "🦊", 3, None]},
    ]
    kind = chance.choice(["object", "object", "array", "anyOf"] + ["simple"] * 4 * depth) if depth < 3 else "simple"
    parts = [random_schema(chance, depth + 1) for _ in range(chance.randint(1, 3) * (kind != "simple"))]
    if kind == "object":
        properties = {f"k{index}": part for index, part in enumerate(parts)}
        extra = chance.choice([False, False, {"type": "integer"}])
        return {
            "type": "object",
            "properties": properties,
            "required": list(properties)[:low],
            "additionalProperties": extra,
        }
    if kind == "array":
        return {"type": "array", "items": parts[0], "minItems": low % 3, "maxItems": 3}
    return {"anyOf": parts} if parts else chance.choice(simple)


def generate(llm, prompts="Go", **options):
    return llm.generate(prompts, progress=False, **options)


@pytest.mark.parametrize("seed", sampled(range(60), 16))
def test_every_finished_reply_validates_and_close_json_finishes_them_all(llm, seed):
    chance = random.Random(seed)
    schema = random_schema(chance)
    options = {
        "temperature": chance.choice([0, 0.7, 1.5]),
        "top_k": chance.choice([0, 3]),
        "top_p": chance.choice([1, 0.5]),
        "seed": seed,
    }
    options |= {
        "frequency_penalty": chance.choice([0, 1]),
        "structured_outputs": {"json": schema},
        "n": 3,
        "max_tokens": 300,
    }
    free, closed = generate(llm, **options), generate(llm, **options, close_json=True)
    assert {each.finish_reason for each in closed} == {"stop"}
    for plain, result in zip(free, closed, strict=True):
        jsonschema.validate(json.loads(result.text), schema, format_checker=jsonschema.FormatChecker())
        assert len(result.tokens) <= 300
        if plain.finish_reason == "stop":
            jsonschema.validate(json.loads(plain.text), schema)


def test_close_json_closes_at_every_limit_that_allows_it_and_else_says_length(llm):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string"}, "b": {"type": "array", "minItems": 1}},
        "required": ["a", "b"],
    }
    results = [
        generate(llm, structured_outputs={"json": schema}, close_json=True, max_tokens=limit, seed=limit)[0]
        for limit in range(1, 50)
    ]
    reasons = [result.finish_reason for result in results]
    assert reasons == sorted(reasons)
    assert (reasons[0], reasons[20]) == ("length", "stop")
    for limit, result in enumerate(results, 1):
        assert len(result.tokens) <= limit
        if result.finish_reason == "stop":
            jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[a-f]{3}-\d\d"}, r"[a-f]{3}-\d\d"),
        ({"choice": ["yes", "yes please", 'n"o', "🦊\n"]}, 'yes|yes please|n"o|🦊\n'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"\(*x\)*"),
    ],
)
def test_a_regex_a_choice_and_a_grammar_hold(llm, structure, pattern):
    for result in generate(llm, structured_outputs=structure, n=16, seed=0, max_tokens=200):
        assert re.fullmatch(pattern, result.text)
        assert result.finish_reason == "stop"


def test_a_pydantic_class_is_parsed(llm):
    class Coat(pydantic.BaseModel):
        colour: Literal["ochre", "teal"]

    class Cat(pydantic.BaseModel):
        age: int = pydantic.Field(ge=0, le=30)
        coat: Coat

    (result,) = llm.chat([{"role": "user", "content": "A cat"}], response_format=Cat, progress=False)
    assert result.parsed == Cat.model_validate_json(result.text)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"not": {"type": "string"}}, "not"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"type": "array", "contains": {"const": 1}}, "contains"),
        ({"if": {"type": "string"}, "then": {"minLength": 3}}, "if"),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, "propertyNames"),
        ({"type": "string", "format": "shoe-size"}, "shoe-size"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, r"oneOf constraints are not supported\. Use anyOf"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "x-guidance"),
        ({"enum": ["x" * 300_000]}, "limit"),
    ],
)
def test_a_keyword_that_is_not_enforced_is_refused_by_name(llm, schema, named):
    with pytest.raises(InvalidRequest, match=named):
        generate(llm, structured_outputs={"json": schema})


def test_whitespace_cannot_run_away(llm):
    blanks = {token: 100 for char in " \n\t" for token in llm._prompter.encode(char)}
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    assert re.fullmatch(r"\[\w+, \w+\]", generate(llm, structured_outputs={"json": schema}, logit_bias=blanks)[0].text)


def test_forced_tokens_take_one_step_and_change_nothing(tiny):
    options = {"structured_outputs": {"regex": "[ab]: the assistant says no more than this [cd]"}, "seed": 3}

    def steps(**more):
        requests = llm._prompter.text_requests("Go", parse(TextOptions, options | more))
        return [output.tokens for taken in llm._runner.outputs.stream(requests) for _, output in taken]

    with bentobelt.LLM(tiny, speculation="off") as llm:
        quick = steps()
        with_logprobs = steps(logprobs=0)
    assert len(quick) <= 3 < len(with_logprobs)
    assert sum(quick, []) == sum(with_logprobs, [])  # noqa: RUF017


def test_a_grammar_that_fails_ends_only_its_own_request(tiny, llm):
    options = {"logprobs": 0, "seed": 0, "max_tokens": 9}
    kinds = [{"structured_outputs": {"regex": "[a-z]{99}"}}] * 2 + [{}]
    broken, guided, free = requests = [
        llm._prompter.text_requests("Go", parse(TextOptions, options | kind))[0] for kind in kinds
    ]
    engine = models.engine(tiny)
    for request in requests:
        engine.add(request)
    engine.step()
    broken.guide.matcher.consume_token(1)
    outputs = {output.request: output for output in engine.step().outputs}
    assert "grammar failed" in str(outputs[broken].error)
    assert outputs[guided].tokens
    assert outputs[free].tokens


@pytest.mark.parametrize(
    "string",
    [
        {"pattern": "abc"},
        {"pattern": "^[a-z]+xyz$"},
        {"pattern": r"\d{3}-\d{4}", "minLength": 12},
        {"pattern": "^(a.*xx|b.*yy)$"},
        {"pattern": "狐狸"},
        {"format": "email"},
        {"format": "uri"},
    ],
    ids=str,
)
def test_close_json_finds_its_way_out_of_a_pattern(llm, string):
    schema = {"type": "array", "items": {"type": "string", **string}, "minItems": 2}
    for result in generate(llm, structured_outputs={"json": schema}, close_json=True, n=8, seed=0, max_tokens=60):
        assert result.finish_reason == "stop"
        jsonschema.validate(json.loads(result.text), schema)
