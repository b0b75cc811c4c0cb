"""Counting a call's tokens for the request that it is part of."""

from collections.abc import Sequence

from bentobelt.conversation.events import CallEnd
from bentobelt.engine.messages import Output, Request
from bentobelt.errors import Overloaded
from bentobelt.runtime.telemetry import tracing
from bentobelt.runtime.telemetry.usage import Usage


class Account:
    """Making one counts the prompts, and raises RateLimited if the key has no tokens left."""

    def __init__(self, usage: Usage, runner: str, requests: Sequence[Request]) -> None:
        self._usage = usage
        self._runner = runner
        self._after_call: set[Request] = set()  # whose latest event has ended a call to a tool
        self._has_begun = False
        prompts = {id(request.read): request.read for request in requests}
        self._prompt_tokens = sum(map(len, prompts.values()))
        usage.admit(runner, self._prompt_tokens)
        self._trace = tracing.current.get()

    def count(self, news: Sequence[tuple[int, Output]]) -> None:
        tokens = 0
        for _, output in news:
            tokens += len(output.tokens)
            self._note_end(output)
            if output.request.adapter and not output.error:  # so it is no name that a caller has made up
                self._usage.tally(self._runner).model = output.request.adapter
        if not self._has_begun and not tokens and any(isinstance(output.error, Overloaded) for _, output in news):
            self._usage.count(self._runner, prompt_tokens=-self._prompt_tokens)  # which were never read
        elif self._trace:
            self._trace.count(0 if self._has_begun else self._prompt_tokens, tokens)
        self._has_begun = True
        self._usage.count(self._runner, output_tokens=tokens)

    def _note_end(self, output: Output) -> None:
        if output.events and isinstance(output.events[-1], CallEnd):
            self._after_call.add(output.request)
        elif output.events:
            self._after_call.discard(output.request)
        if output.finish:
            has_called = output.finish == "stop" and output.request in self._after_call
            self._usage.finishes.add("tool_calls" if has_called else output.finish)
