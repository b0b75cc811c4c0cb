"""The engine with no server."""

import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ValidationError
from tqdm.auto import tqdm

from bentobelt.engine.messages import Request, with_adapter
from bentobelt.errors import InvalidRequest, Overloaded, brief
from bentobelt.generation.chat_options import ChatOptions
from bentobelt.generation.completion import Collector, Completion
from bentobelt.generation.options import TextOptions
from bentobelt.generation.runnable import LanguageModel
from bentobelt.generation.validation import parse
from bentobelt.runtime.runner import Runner
from bentobelt.settings import Settings

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

Conversation = Sequence[Mapping[str, Any]]
# Nobody reads along, so steps are as large as is efficient.
OFFLINE = {"target_gap_ms": 1e9, "replicas": 1, "on_demand": False}


class LLM:
    """Loads a model on one device, and runs lists of prompts as one batch. Keyword arguments are settings."""

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        named = {"model": str(model)} if model else {}
        self._settings = Settings(**(OFFLINE | named | settings))
        self._one_at_a_time = threading.Lock()
        self._resources = ExitStack()
        self._runner = self._resources.enter_context(Runner(LanguageModel, settings=self._settings))
        self._prompter: Prompter = self._runner.prompter.run()

    def generate(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        *,
        progress: bool = True,
        adapter: str | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Continue each prompt, a text or token ids. Results are in order, `n` in a row for each prompt.

        Options are those of /v1/completions, and `response_format` may also be a pydantic class.
        """
        response_class = _take_class(options)
        parsed = parse(TextOptions, options)
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        (requests,) = _prepare_all(listed, lambda prompt: self._prompter.text_requests(prompt, parsed))
        results = self._run(self._adapted(requests, adapter), response_class, progress)
        if parsed.echo:
            for index, result in enumerate(results):
                result.text = self._prompter.prompt_text(listed[index // parsed.n]) + result.text
        return results

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        *,
        progress: bool = True,
        adapter: str | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Answer one list of messages, or each of several. Options are those of /v1/chat/completions."""
        response_class = _take_class(options)
        listed: list[Any] = list(conversations)
        is_one_conversation = bool(listed) and isinstance(listed[0], Mapping)
        if is_one_conversation:
            listed = [listed]

        def prepare(messages: Conversation) -> list[Request]:
            parsed = parse(ChatOptions, {"messages": messages, **options})
            return self._prompter.chat_requests(parsed.conversation(), parsed, top_logprobs=parsed.alternatives)

        results = []
        for requests in _prepare_all(listed, prepare):
            results += self._run(self._adapted(requests, adapter), response_class, progress)
        return results

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adapted(self, requests: list[Request], adapter: str | None) -> list[Request]:
        if adapter is not None and adapter not in self._settings.adapters:
            raise InvalidRequest(f"adapter: {adapter!r} is not in the setting adapters", "adapter")
        return with_adapter(requests, adapter)

    def _run(self, requests: list[Request], response_class: type[BaseModel] | None, progress: bool) -> list[Completion]:
        collectors = [Collector(request) for request in requests]
        self._collect(requests, collectors, progress)
        results = [collector.completion for collector in collectors]
        if response_class:
            _parse_results(results, response_class)
        errors = [result.error for result in results if result.error]
        if errors:
            message = f"{len(errors)} of {len(results)} results have an error, such as: {brief(errors[0])}"
            warnings.warn(message, stacklevel=3)
        return results

    def _collect(self, requests: list[Request], collectors: list[Collector], progress: bool) -> None:
        """Runs as many requests at once as the engine has places for."""
        places = self._settings.max_running + self._settings.max_waiting
        with self._one_at_a_time, tqdm(total=len(requests), unit="text", disable=not progress) as bar:
            for first in range(0, len(requests), places):
                with closing(self._runner.outputs.stream(requests[first : first + places])) as stream:
                    for index, output in itertools.chain.from_iterable(stream):
                        collectors[first + index].add(output)
                        if output.finish or output.error:
                            bar.update()


def _parse_results(results: list[Completion], response_class: type[BaseModel]) -> None:
    for result in results:
        if result.finish_reason == "stop":
            try:
                result.parsed = response_class.model_validate_json(result.text)
            except ValidationError as error:  # by a validator that no schema can express
                result.error = error


def _take_class(options: dict[str, Any]) -> type[BaseModel] | None:
    """If `response_format` is a pydantic class, returns it, and leaves its schema in its place."""
    response_class = options.get("response_format")
    if not (isinstance(response_class, type) and issubclass(response_class, BaseModel)):
        return None
    options["response_format"] = {
        "type": "json_schema",
        "json_schema": {"schema": _forbid_extra_fields(response_class.model_json_schema())},
    }
    return response_class


def _forbid_extra_fields(schema: dict[str, Any]) -> dict[str, Any]:
    """pydantic would drop fields that a class lacks, so the model may not write any."""
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def _prepare_all(prompts: list[Any], prepare: Callable[[Any], list[Request]]) -> Iterator[list[Request]]:
    """All are checked before any runs, unless their images cannot be held at once. They then come in several lists."""
    requests: list[Request] = []
    index = 0
    while index < len(prompts):
        try:
            requests += prepare(prompts[index])
            index += 1
            continue
        except InvalidRequest as error:
            raise InvalidRequest(f"item {index}: {error}", error.param) from None
        except Overloaded:
            if not requests:
                raise
        yield requests
        requests.clear()
    yield requests
