"""The engine with no server."""

import itertools
import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ValidationError
from tqdm.auto import tqdm

from bentobelt.engine.messages import Request
from bentobelt.errors import InvalidRequest, brief
from bentobelt.generation.completion import Collector, Completion
from bentobelt.generation.options import ChatOptions, TextOptions, parse
from bentobelt.generation.runnable import LanguageModel
from bentobelt.runtime.runner import Runner
from bentobelt.settings import Settings

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

Conversation = Sequence[Mapping[str, Any]]
OFFLINE = {"target_gap_ms": 1e9, "replicas": 1}  # nobody reads along, so steps are as large as is efficient


class LLM:
    """Loads a model on one device, and runs lists of prompts as one batch. Keyword arguments are settings."""

    def __init__(self, model: str | None = None, **settings: Any) -> None:
        self._settings = Settings(**OFFLINE | ({"model": str(model)} if model else {}) | settings)
        self._resources, self._one_at_a_time = ExitStack(), threading.Lock()
        self._runner = self._resources.enter_context(Runner(LanguageModel, settings=self._settings))
        self._prompter: Prompter = self._runner.prompter.run()

    def generate(
        self, prompts: str | Iterable[str | Sequence[int]], *, progress: bool = True, **options: Any
    ) -> list[Completion]:
        """Continue each prompt, a text or token ids. Results are in order, `n` in a row for each prompt.

        Options are those of /v1/completions, and `response_format` may also be a pydantic class.
        """
        shape = _take_class(options)
        parsed, listed = parse(TextOptions, options), [prompts] if isinstance(prompts, str) else list(prompts)
        requests = _each(listed, lambda prompt: self._prompter.text_requests(prompt, parsed))
        results = self._run(requests, [Collector(request) for request in requests], shape, progress)
        for index, result in enumerate(results if parsed.echo else ()):
            prompt = listed[index // parsed.n]
            result.text = (prompt if isinstance(prompt, str) else self._prompter.decode(prompt)) + result.text
        return results

    def chat(
        self, conversations: Conversation | Iterable[Conversation], *, progress: bool = True, **options: Any
    ) -> list[Completion]:
        """Answer one list of messages, or each of several. Options are those of /v1/chat/completions."""
        shape = _take_class(options)
        listed: list[Any] = list(conversations)
        listed = [listed] if listed and isinstance(listed[0], Mapping) else listed
        collectors: list[Collector] = []

        def prepare(messages: Conversation) -> list[Request]:
            parsed = parse(ChatOptions, {"messages": messages, **options})
            requests = self._prompter.chat_requests(parsed)
            collectors.extend(Collector.for_chat(each, parsed, self._prompter.template.syntax) for each in requests)
            return requests

        return self._run(_each(listed, prepare), collectors, shape, progress)

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self, requests: list[Request], collectors: list[Collector], shape: type[BaseModel] | None, progress: bool
    ) -> list[Completion]:
        size = self._settings.max_running + self._settings.max_waiting
        with self._one_at_a_time, tqdm(total=len(requests), unit="text", disable=not progress) as bar:
            for first in range(0, len(requests), size):
                with closing(self._runner.outputs.stream(requests[first : first + size])) as outputs:
                    for index, output in itertools.chain.from_iterable(outputs):
                        collectors[first + index].add(output)
                        bar.update(bool(output.finish or output.error))
        results = [collector.completion for collector in collectors]
        for result in results:
            if shape and result.finish_reason == "stop":
                try:
                    result.parsed = shape.model_validate_json(result.text)
                except ValidationError as error:  # by a validator that no schema can express
                    result.error = error
        if failed := [result.error for result in results if result.error]:
            warnings.warn(
                f"{len(failed)} of {len(results)} results have an error, such as: {brief(failed[0])}", stacklevel=3
            )
        return results


def _take_class(options: dict[str, Any]) -> type[BaseModel] | None:
    shape = options.get("response_format")
    if not (isinstance(shape, type) and issubclass(shape, BaseModel)):
        return None
    options["response_format"] = {"type": "json_schema", "json_schema": {"schema": _closed(shape.model_json_schema())}}
    return shape


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """pydantic would drop fields that a class lacks, so the model may not write any."""
    for each in (schema, *schema.get("$defs", {}).values()):
        if "properties" in each:
            each.setdefault("additionalProperties", False)
    return schema


def _each(prompts: list[Any], prepare: Any) -> list[Request]:
    """All are checked before any runs."""
    requests = []
    for index, prompt in enumerate(prompts):
        try:
            requests += prepare(prompt)
        except InvalidRequest as error:
            raise InvalidRequest(f"item {index}: {error}", error.param) from None
    return requests
