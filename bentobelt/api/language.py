"""Running a language model for a request in any dialect."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from anyio.to_thread import run_sync
from starlette.responses import Response

from bentobelt.api.streams import EventStream
from bentobelt.api.writer import Writer
from bentobelt.engine.messages import Output
from bentobelt.runtime.caller import key_name
from bentobelt.runtime.runner import Runner
from bentobelt.serving import replies

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

NewWriter = Callable[[Any, "Prompter", str, str], Writer]  # from a body, and the names of the model and the key
Lookup = Callable[[Any, "Prompter"], dict[str, Any]]  # from a body to its reply


class LanguageRoutes:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._known_prompter: Prompter | None = None

    async def generate(self, new_writer: NewWriter, body: Any) -> Response:
        writer = await run_sync(new_writer, body, await self._prompter(), self._runner.name, key_name.get())
        if body.stream:
            return EventStream(self._events(writer), writer.error_event)
        async with aclosing(self._runner.outputs.async_stream(writer.requests)) as stream:
            async for outputs in stream:
                for index, output in outputs:
                    writer.collect(index, output.checked())
        if writer.requests[0].top_logprobs is None:
            return writer.whole()
        return await run_sync(writer.whole)  # logprobs are too slow to write on the event loop

    async def look_up(self, lookup: Lookup, body: Any) -> Response:
        """For a route that needs only the tokenizer."""
        return replies.json_response(await run_sync(lookup, body, await self._prompter()))

    async def _prompter(self) -> "Prompter":
        if self._known_prompter is None:
            self._known_prompter = await self._runner.prompter.async_run()
        return self._known_prompter

    async def _events(self, writer: Writer) -> AsyncGenerator[bytes, None]:
        def write(outputs: list[tuple[int, Output]]) -> bytes:
            return b"".join([event for index, output in outputs for event in writer.events(index, output.checked())])

        async with aclosing(self._runner.outputs.async_stream(writer.requests)) as stream:
            async for outputs in stream:
                if any(output.prompt_logprobs for _, output in outputs):  # too many to write on the event loop
                    events = await run_sync(write, outputs)
                else:
                    events = write(outputs)
                if events:
                    yield events
        if last := writer.last_events():
            yield b"".join(last)
