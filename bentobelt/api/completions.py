"""POST /v1/completions."""

from collections import defaultdict
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, StrictInt, model_validator

from bentobelt.api.choices import Choices, ChoicesBody, Json, envelope
from bentobelt.api.logprobs import LogprobWriter, PlacedToken, ShownTokens
from bentobelt.api.tokens import Tokens
from bentobelt.engine.messages import Output
from bentobelt.generation.options import MAX_SEQUENCES, TextOptions

if TYPE_CHECKING:
    from bentobelt.generation.prompter import Prompter

DEFAULT_TOKENS = 16  # as OpenAI has it
Prompts = Annotated[list[str], Field(fail_fast=True)] | Annotated[list[Tokens], Field(fail_fast=True)]


class CompletionBody(TextOptions, ChoicesBody):
    prompt: str | Tokens | Prompts
    best_of: StrictInt | None = None

    @property
    def prompts(self) -> list[Any]:
        is_one_prompt = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one_prompt else list(self.prompt)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if len(self.prompts) * self.n > MAX_SEQUENCES:
            raise ValueError(f"prompts times n is over the limit of {MAX_SEQUENCES}")
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        return self


class TextChoices(Choices):
    def __init__(self, body: CompletionBody, prompter: "Prompter", model: str, key: str) -> None:
        requests = []
        for prompt in body.prompts:
            requests += prompter.text_requests(prompt, body, key, DEFAULT_TOKENS)
        super().__init__(body, requests, envelope("cmpl", "text_completion", model), body.echo)
        self._body = body
        self._writer = LogprobWriter(prompter.token_bytes)
        self._prompt_texts = [prompter.prompt_text(prompt) for prompt in body.prompts]
        self._prompt_offsets = []
        if requests[0].wants_prompt_logprobs:
            self._prompt_offsets = [prompter.offsets(prompt) for prompt in body.prompts]
        self._shown = [
            ShownTokens(request, start=len(self._prompt_text(index)), keep_end_token=body.echo)
            for index, request in enumerate(self.requests)
        ]
        self._collected: dict[int, list[PlacedToken]] = defaultdict(list)

    def chunks(self, index: int, output: Output) -> list[Json]:
        text = output.text
        if self.collectors[index].output_count == 1:
            text = self._echo(index) + text
        tokens = self._new_tokens(index, output)
        if text or tokens or output.finish:
            return [self._choice(index, text, tokens)]
        return []

    def collect(self, index: int, output: Output) -> None:
        self.collectors[index].add(output)
        self._collected[index] += self._new_tokens(index, output)

    def take_whole(self, index: int) -> Json:
        text = self._echo(index) + self.collectors[index].completion.text
        return self._choice(index, text, self._collected.pop(index, []))

    def _new_tokens(self, index: int, output: Output) -> list[PlacedToken]:
        """Those whose logprobs can be shown, once the collector has this output. The first brings the prompt's."""
        tokens = self._shown[index].add(output)
        if output.request.wants_prompt_logprobs and self.collectors[index].output_count == 1:
            logprobs = [None, *output.prompt_logprobs]
            offsets = self._prompt_offsets[index // self._body.n]
            return [*map(PlacedToken, output.request.prompt, logprobs, offsets), *tokens]
        return tokens

    def _prompt_text(self, index: int) -> str:
        return self._prompt_texts[index // self._body.n]

    def _echo(self, index: int) -> str:
        return self._prompt_text(index) if self._body.echo else ""

    def _choice(self, index: int, text: str, tokens: list[PlacedToken]) -> Json:
        return {
            "index": index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._writer.for_completion(tokens),
            "finish_reason": self.collectors[index].completion.finish_reason,
        }
