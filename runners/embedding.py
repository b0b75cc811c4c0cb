"""Sentence embeddings, as sentence-transformers computes them."""

import os
from typing import Annotated, Any, cast

from typing_extensions import TypedDict

import bentobelt
from runners.encoder import FEW, Encoder, Text, by_length
from runners.pretrained import positions
from runners.sentence_files import SentenceFiles
from runners.tokens import Row, encode


class Embedded(TypedDict):
    embedding: list[float]
    tokens: int


class Embedding(Encoder):
    def __init__(self, model: bentobelt.Model) -> None:
        self.files = SentenceFiles(model)
        self.pool, self.pools_prompt = self.files.pooling()
        self.layers = self.files.later_layers(self.device)
        super().__init__(model, "AutoModel")
        if self.files.longest:
            self.longest = min(self.files.longest, positions(self.network) or self.files.longest)
        self.pad_token = self.tokenizer.pad_token_id or 0
        self.message_format = self.files.message_format
        if not self.files.modules and self.tokenizer.chat_template:
            self.message_format = "flat"

    def count_tokens(self, texts: list[str], prompt_name: str | None = None, *_: Any, **__: Any) -> int:
        return sum(min(len(row), self.longest) for row in self.tokenize(self.prompt(prompt_name), texts))

    @bentobelt.method(batch=by_length(), count_tokens=count_tokens)
    def embed(
        self, texts: Annotated[list[Text], FEW], prompt_name: str | None = None, truncate: bool | None = None
    ) -> list[Embedded]:
        """An embedding for each text, after the model's prompt of this name. One too long is refused, or truncated."""
        prompt = self.prompt(prompt_name)
        rows = [self.fitted(row, truncate) for row in self.tokenize(prompt, texts)]
        skipped = self.prompt_length(prompt) if prompt and not self.pools_prompt and not self.message_format else 0
        states = self.outputs([row for row in rows if isinstance(row, Row)], "last_hidden_state")

        def embedded(count: int) -> Embedded:
            return Embedded(embedding=self.vector(next(states)[: max(1, count)], count, skipped), tokens=count)

        return cast(list[Embedded], [embedded(len(row)) if isinstance(row, Row) else row for row in rows])

    def prompt(self, name: str | None) -> str:
        if name is not None and name not in self.files.prompts:
            known = ", ".join(self.files.prompts) or "none"
            raise bentobelt.InvalidRequest(f"prompt_name: this model's prompts are {known}", "prompt_name")
        return self.files.default_prompt if name is None else self.files.prompts[name]

    def vector(self, states: Any, count: int, skipped: int) -> list[float]:
        """From one text's states alone, so that no sum's order depends on its batch."""
        mask = states.new_zeros(1, len(states), 1)
        mask[0, skipped:count] = 1
        vectors = self.pool(states[None], mask)
        for layer in self.layers:
            vectors = layer(vectors)
        return list(vectors[0, : self.files.dimensions].tolist())

    def prompt_length(self, prompt: str) -> int:
        """In tokens, without one that the tokenizer puts at the end of a text."""
        tokens = self.tokenize(prompt, [""])[0].inputs["input_ids"]
        return len(tokens) - 1 if tokens[-1] in self.tokenizer.all_special_ids else len(tokens)

    def tokenize(self, prompt: str, texts: list[str]) -> list[Row]:
        if self.message_format:
            return self.tokenize_as_chats(prompt, texts)
        return encode(
            self.tokenizer, [(prompt + text).lower() if self.files.lowercase else prompt + text for text in texts]
        )

    def tokenize_as_chats(self, prompt: str, texts: list[str]) -> list[Row]:
        """A text that is cut still ends as the template does, since that is where such models are pooled."""
        chats = [self.chat_tokens(prompt, text) for text in texts]
        ending = 0
        if any(len(tokens) > self.longest for tokens in chats):
            ending = len(os.path.commonprefix([self.chat_tokens(prompt, text)[::-1] for text in ("0", "1 2 3 4")]))
        return [
            Row({"input_ids": tokens, "attention_mask": [1] * len(tokens)}, [0] * (len(tokens) - ending) + [1] * ending)
            for tokens in chats
        ]

    def chat_tokens(self, prompt: str, text: str) -> list[Any]:
        message = self.files.message
        messages = [message("system", prompt), message("user", text)] if prompt else [message("user", text)]
        rendered = self.tokenizer.apply_chat_template(messages, tokenize=False, **self.files.template_options)
        rendered = rendered.lower() if self.files.lowercase else rendered
        return list(self.tokenizer.encode(rendered, add_special_tokens=False, verbose=False))
