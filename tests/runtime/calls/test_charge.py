"""The tokens of methods other than an engine's, against a key's limit."""

import contextvars
import threading

import pytest

from bentobelt import Batching, InvalidRequest, Runnable, Runner, method
from bentobelt.errors import RateLimited
from bentobelt.runtime.calls import caller
from bentobelt.runtime.telemetry import meters
from bentobelt.runtime.telemetry.usage import TokenLimit, Usage
from tests.waiting import eventually


class Counted(Runnable):
    def __init__(self, gate):
        self.gate = gate

    @method(batch=Batching(), count_tokens=lambda self, texts: sum(len(text.split()) for text in texts))
    def tag(self, texts):
        self.gate.wait()
        return [InvalidRequest("it is bad") if "bad" in text else None for text in texts]

    @method(batch=Batching())
    def embed(self, texts):
        self.gate.wait()
        return [{"embedding": [0], "tokens": len(text.split())} for text in texts]

    @method(count_tokens=lambda self, text: len(text.split()))
    def repeat(self, text):
        yield from text.split() * 2


def charged(limit, work):
    """The tokens that a request has used, in and out."""
    usage = Usage()
    usage.limit = limit
    context = contextvars.copy_context()
    context.run(caller.usage.set, usage)
    context.run(work)
    (tally,) = usage.tallies.values()
    return tally.prompt_tokens, tally.output_tokens


@pytest.mark.parametrize("name", ["tag", "embed"])
def test_calls_that_come_together_are_counted_as_they_are_let_in(callers, name):
    gate = threading.Event()
    limit = TokenLimit(600, clock=lambda: 0)
    with Runner(Counted, init={"gate": gate}, name=f"counted {name}") as runner:
        calls = [callers.submit(charged, limit, lambda: getattr(runner, name).run(["ab " * 301])) for _ in range(15)]
        eventually(lambda: sum(call.done() for call in calls) == 13)
        gate.set()
        assert [call.result() for call in calls if not isinstance(call.exception(), RateLimited)] == [(301, 0)] * 2
    assert meters.totals()[runner.name]["prompt_tokens"] == 602


def test_a_call_that_is_refused_whole_costs_nothing_and_a_streams_items_count_as_output():
    gate = threading.Event()
    gate.set()
    limit = TokenLimit(8, clock=lambda: 0)
    with Runner(Counted, init={"gate": gate}) as runner:
        with pytest.raises(InvalidRequest, match="unexpected keyword"):
            charged(limit, lambda: runner.embed.run(["good " * 9], unknown=1))
        with pytest.raises(InvalidRequest, match=r"texts\.1: it is bad"):
            charged(limit, lambda: runner.tag.run(["good", "bad"]))
        assert charged(limit, lambda: list(runner.repeat.stream("a b"))) == (2, 4)
        with pytest.raises(RateLimited):
            charged(limit, lambda: runner.tag.run(["a"]))
