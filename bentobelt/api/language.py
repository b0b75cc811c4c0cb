"""Running a language model for a request in any dialect."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from anyio.to_thread import run_sync
from starlette.responses import Response

from bentobelt.api.directory import Served
from bentobelt.api.streams import EventStream
from bentobelt.api.writer import Writer
from bentobelt.engine.messages import Output, with_adapter
from bentobelt.errors import PromptTooLong
from bentobelt.runtime.calls import caller
from bentobelt.runtime.replicas.pool import ReplicaPool
from bentobelt.runtime.runner import served_model_of
from bentobelt.serving.http import replies

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

NewWriter = Callable[[Any, "Prompter", str, str], Writer]  # from a body, and the names of the model and the key
Refusal = Callable[[Any, str, PromptTooLong], bytes]  # from a body and the model's name
Lookup = Callable[[Any, "Prompter"], dict[str, Any]]  # from a body to its reply

_prompters: WeakKeyDictionary[ReplicaPool, "Prompter"] = WeakKeyDictionary()  # asking for one waits for a step


async def generate(new_writer: NewWriter, refusal: Refusal | None, served: Served, body: Any) -> Response:
    """With a `refusal`, a stream whose prompt is too long gets those events, and no 400."""
    generation = _Generation(new_writer, served, body)

    async def events_or_refusal(refusal: Refusal) -> AsyncGenerator[bytes, None]:
        try:
            async with aclosing(generation.events()) as events:
                async for event in events:
                    yield event
        except PromptTooLong as error:
            yield refusal(body, served.name, error)

    if body.stream:
        return EventStream(events_or_refusal(refusal) if refusal else generation.events(), generation.error_event)
    return await generation.whole()


async def look_up(lookup: Lookup, served: Served, body: Any) -> Response:
    """For a route that needs only the tokenizer."""
    async with _one_version(served) as prompter:
        return replies.json_response(await run_sync(lookup, body, prompter))


@asynccontextmanager
async def _one_version(served: Served) -> AsyncIterator["Prompter"]:
    """Within it, the request's calls go to the version whose prompter this is."""
    if usage := caller.usage.get():
        usage.tally(served.runner.name).model = served.name
    with served_model_of(served.runner).lease() as lease:
        pool = await lease.async_wait()
        if pool not in _prompters:
            _prompters[pool] = await served.runner.prompter.async_run()
        yield _prompters[pool]


class _Generation:
    def __init__(self, new_writer: NewWriter, served: Served, body: Any) -> None:
        self._new_writer = new_writer
        self._served = served
        self._body = body
        self._writer: Writer

    async def whole(self) -> Response:
        async with self._outputs() as stream:
            async for outputs in stream:
                for index, output in outputs:
                    self._writer.collect(index, output.checked())
        if self._writer.requests[0].top_logprobs is None:
            return self._writer.whole()
        return await run_sync(self._writer.whole)  # logprobs are too slow to write on the event loop

    async def events(self) -> AsyncGenerator[bytes, None]:
        async with self._outputs() as stream:
            async for outputs in stream:
                if any(output.prompt_logprobs for _, output in outputs):  # too many to write on the event loop
                    events = await run_sync(self._write, outputs)
                else:
                    events = self._write(outputs)
                if events:
                    yield events
        if last := self._writer.last_events():
            yield b"".join(last)

    def error_event(self, error: Exception) -> bytes:
        """Once there has been an event."""
        return self._writer.error_event(error)

    @asynccontextmanager
    async def _outputs(self) -> AsyncIterator[AsyncIterator[list[tuple[int, Output]]]]:
        served = self._served
        async with _one_version(served) as prompter:
            self._writer = await run_sync(self._new_writer, self._body, prompter, served.name, caller.key_name.get())
            requests = with_adapter(self._writer.requests, served.adapter)
            async with aclosing(served.runner.outputs.async_stream(requests)) as stream:
                yield stream

    def _write(self, outputs: list[tuple[int, Output]]) -> bytes:
        writer = self._writer
        return b"".join([event for index, output in outputs for event in writer.events(index, output.checked())])
