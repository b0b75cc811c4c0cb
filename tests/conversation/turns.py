"""Standing in for a model: giving a request's state the tokens of a script, or random ones that its grammar allows."""

import json
import os

import numpy as np

from bentobelt.engine.request_state import RequestState, Sample
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.completion import Collector
from bentobelt.generation.validation import parse

ASK = [{"role": "user", "content": "What now?"}]


def tool(name, schema, **more):
    return {"type": "function", "function": {"name": name, "description": "Does it", "parameters": schema, **more}}


def record(required=None, **properties):
    return {"type": "object", "properties": properties, "required": list(properties) if required is None else required}


def calling(*calls, **more):
    """The assistant's turn, from pairs of a name and arguments."""
    written = [
        {"id": f"call_{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": written, **more}


def calls_of(completion):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in completion.tool_calls]


def request(prompter, **fields):
    options = parse(ChatOptions, {"messages": ASK, **fields})
    return prompter.chat_requests(options.conversation(), options, top_logprobs=options.alternatives)[0]


def prompt(prompter, **fields):
    return prompter.decode(request(prompter, **fields).prompt)


def script(prompter, turn, **fields):
    """What the template itself writes for a turn, as a model would: after the prompt, and up to an end token."""
    asked = request(prompter, **fields)
    whole = request(prompter, **fields | {"messages": [*ASK, turn], "add_generation_prompt": False}).prompt
    tokens = whole[len(os.path.commonprefix([asked.prompt, whole])) :]
    end = next((index for index, token in enumerate(tokens) if token in asked.end_tokens), len(tokens))
    return prompter.decode(tokens[:end])


def answer(prompter, next_token, **fields):
    """`next_token` is given the request, and the tokens so far."""
    asked = request(prompter, **fields)
    state = RequestState(asked, prompter.tokenizer, now=0)
    collector = Collector(asked)
    collector.add(state.take_output())
    while not collector.completion.finish_reason:
        state.accept([Sample(next_token(asked, collector.completion.tokens), None)])
        collector.add(state.take_output())
    return collector.completion


def recite(prompter, text, **fields):
    """The completion if the model writes this text, or None if its grammar would not let it."""
    tokens = prompter.encode(text, add_special=False)

    def next_token(asked, so_far):
        token = tokens[len(so_far)] if len(so_far) < len(tokens) else min(asked.end_tokens)
        if so_far != tokens[: len(so_far)] or (asked.guide and not asked.guide.allows([token])):
            raise LookupError(prompter.decode(so_far))
        return token

    try:
        completion = answer(prompter, next_token, **fields)
    except LookupError:
        return None
    shared = min(len(tokens), len(completion.tokens))
    return completion if completion.tokens[:shared] == tokens[:shared] else None


def wander(prompter, chance, **fields):
    """Any tokens that the grammar allows, with a liking for ASCII, and now and then a closing of the syntax."""
    frames = getattr(prompter.chat.template.with_tools.syntax.calls.arguments, "frames", {})
    closing = prompter.chat.tokens_of(frames["string"].closing) if frames else []
    liked = prompter.encode("\"'}]),1-.\\ \nabtn[{<", add_special=False)
    weights = np.full(prompter.tokenizer.get_vocab_size(), 0.02)
    weights[liked] = 1
    weights[256:] = 4
    planned = []

    def next_token(asked, _):
        if not (planned and asked.guide.allows(planned)):
            planned[:] = closing if chance.random() < 0.2 else []
        if planned and asked.guide.allows(planned):
            return planned.pop(0)
        allowed = np.flatnonzero(np.frombuffer(asked.guide.matcher.compute_logit_bias(), np.uint8))
        return int(chance.choices(allowed, weights[allowed])[0])

    return answer(prompter, next_token, **fields)
