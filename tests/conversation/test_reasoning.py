"""Reasoning: read apart from the answer, and kept to its budget."""

import json
import random

import pytest

from tests.conversation.templates import REASONING, prompter
from tests.conversation.turns import (
    ASK,
    answer,
    calling,
    calls_of,
    prompt,
    recite,
    record,
    request,
    script,
    tool,
    wander,
)

THOUGHT = "They ask.\n\nSo I answer."
TOOLS = [tool("weather", record(city={"type": "string"}))]
FORMAT = {"type": "json_schema", "json_schema": {"schema": record(a={"enum": ["x"]}) | {"additionalProperties": False}}}
# What each model writes before and after its reasoning, and after its answer.
AROUND = {
    "JSON in tags": ("<think>\n", "\n</think>\n\n", ""),
    "wrapped text": ("<|plan|>", "<|/plan|><|say|>", "<|/say|>"),
    "XML parameters after an opened thought": ("", "\n</think>\n\n", ""),
    "channels": ("<|to|>notes<|body|>", "<|next|><|start|>assistant<|to|>user<|body|>", ""),
}


@pytest.fixture(params=REASONING)
def name(request):
    return request.param


def reasons(name, text, **fields):
    opening, closing, end = AROUND[name]
    return recite(prompter(name), opening + THOUGHT + closing + text + end, **fields)


def reasons_for_ever(name, **fields):
    """After the reasoning is closed for it, it ends its turn as soon as it may."""
    model = prompter(name)
    opening = model.encode(AROUND[name][0], add_special=False)
    (filler,) = model.encode("z", add_special=False)

    def next_token(asked, so_far):
        if so_far == opening[: len(so_far)] != opening:
            return opening[len(so_far)]
        return filler if asked.reader.stage.name == "REASONING" else min(asked.end_tokens)

    return answer(model, next_token, **fields)


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS}])
def test_reasoning_comes_apart_from_the_text(name, fields):
    result = reasons(name, "It is 3 < 4.", **fields)
    assert (result.reasoning, result.text, result.finish_reason) == (THOUGHT, "It is 3 < 4.", "stop")


def test_reasoning_may_come_before_a_call_that_is_required(name):
    model = prompter(name)
    text = script(model, calling(("weather", {"city": "Oslo"}), reasoning=THOUGHT), tools=TOOLS)
    result = recite(model, text, tools=TOOLS, tool_choice="required")
    assert (result.reasoning, result.text, calls_of(result)) == (THOUGHT, "", [("weather", {"city": "Oslo"})])


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"response_format": FORMAT}, '{"a": "x"}'),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "no"),
        ({"structured_outputs": {"grammar": 'start: "a" b\nb: /[0-9]/'}}, "a1"),
    ],
)
def test_a_format_applies_after_the_reasoning(name, fields, text):
    result = reasons(name, text, **fields)
    assert (result.reasoning, result.text) == (THOUGHT, text)
    assert reasons(name, "Well", **fields) is None


def test_a_stop_string_is_for_the_answer_alone(name):
    result = reasons(name, "One.\n\nTwo.", stop=["\n", "ask"])
    assert (result.reasoning, result.text) == (THOUGHT, "One.")


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_reasoning_is_closed_at_its_budget(name, budget):
    result = reasons_for_ever(name, thinking_token_budget=budget, max_tokens=99)
    assert result.finish_reason == "stop"
    assert budget - 1 <= len(result.reasoning) <= budget  # a newline after the opening counts too


def test_effort_goes_to_a_template_that_knows_it_and_is_a_budget_for_any_other():
    assert "effort high" in prompt(prompter("channels"), reasoning_effort="xhigh")
    assert request(prompter("channels"), reasoning_effort="low").reasoning_limit is None
    lengths = [
        len(reasons_for_ever("wrapped text", reasoning_effort=effort, max_tokens=1200).reasoning)
        for effort in ("none", "minimal", "low", "high")
    ]
    assert lengths == [0, 256, 1024, 1199]
    assert prompt(prompter("JSON in tags"), reasoning_effort="none").endswith("<think>\n\n</think>\n\n")
    assert prompt(prompter("no tools"), reasoning_effort="low") == prompt(prompter("no tools"))


@pytest.mark.parametrize("max_tokens", [40, 41, 64])
def test_json_is_closed_in_time_even_from_within_the_reasoning(name, max_tokens):
    for seed in range(4):
        result = wander(
            prompter(name), random.Random(seed), response_format=FORMAT, close_json=True, max_tokens=max_tokens
        )
        assert (json.loads(result.text), result.finish_reason) == ({"a": "x"}, "stop")


def test_a_marker_that_is_spelled_with_ordinary_tokens_is_only_text():
    model = prompter("JSON in tags")
    tokens = [token for piece in ("<think>", "a <", "/think> b", "</think>", "c") for token in model.encode(piece)]
    result = answer(model, lambda _, so_far: tokens[len(so_far)], max_tokens=len(tokens))
    assert (result.reasoning, result.text) == ("a </think> b", "c")


def test_a_continued_message_is_text_unless_its_reasoning_is_still_open():
    def continuing(content, text):
        messages = [*ASK, {"role": "assistant", "content": content}]
        result = recite(prompter("JSON in tags"), text, messages=messages, continue_final_message=True)
        return result.reasoning, result.text

    assert continuing("It is", " late.") == ("", " late.")
    assert continuing("<think>\nSo", "far.</think>Late.") == ("far.", "Late.")


def test_past_reasoning_reaches_a_template_by_either_name(name):
    for field in ("reasoning", "reasoning_content"):
        turn = calling(("weather", {"city": "Oslo"}), **{field: THOUGHT})
        result = {"role": "tool", "tool_call_id": "call_0", "content": "Rain"}
        assert THOUGHT in prompt(prompter(name), messages=[*ASK, turn, result], tools=TOOLS)
