"""Requests that use every feature which keeps state from token to token."""

import random
from dataclasses import replace

from tests.conversation.templates import TEMPLATES
from tests.conversation.turns import record, request, tool

TEMPLATE = TEMPLATES["XML parameters after an opened thought"]


def crowd(prompter, seed):
    """Made afresh for each run, since a request's grammar and reader are used up."""
    chance = random.Random(seed)
    schema = record(a={"type": "string", "maxLength": 6}, b={"enum": [1, 22]}) | {"additionalProperties": False}
    kinds = [
        {"stop": ["the", "e\n"]},
        {"min_tokens": 9, "logit_bias": {0: 5}},
        {"tools": [tool("f", schema)], "tool_choice": "required"},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        {"structured_outputs": {"regex": "(the name|user [a-c]{2} )+"}},
        {"structured_outputs": {"grammar": 'start: x "1"\nx[stop="z"]: /[w-z]*/'}},
        {},
    ]
    sampling = [
        {"temperature": 0},
        {"top_p": 0.9, "top_k": 30},
        {"presence_penalty": 1, "frequency_penalty": -0.4, "repetition_penalty": 1.3},
    ]
    requests = []
    for kind in kinds:
        fields = kind | chance.choice(sampling) | chance.choice([{}, {"logprobs": True, "top_logprobs": 2}])
        limits = {"max_tokens": chance.randint(30, 90), "thinking_token_budget": chance.randint(0, 9)}
        asked = request(prompter, seed=chance.randrange(99), **fields, **limits)
        requests.append(replace(asked, open_ended=True))
    closing = {"response_format": {"type": "json_object"}, "close_json": True, "max_tokens": 40}
    return [*requests, request(prompter, seed=seed, **closing)]
