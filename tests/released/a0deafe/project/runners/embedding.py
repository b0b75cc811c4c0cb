"""Sentence embeddings, as sentence-transformers computes them."""

import os
from typing import Annotated, Any

from typing_extensions import TypedDict

import bentobelt
from runners.pretrained import FEW, Encoder, Text, by_length
from runners.sentence_files import SentenceFiles


class Embedded(TypedDict):
    embedding: list[float]
    tokens: int


class Embedding(Encoder):
    def __init__(self, model: bentobelt.Model) -> None:
        self.files = SentenceFiles(model)
        self.pool, self.pools_prompt = self.files.pooling()
        self.layers = self.files.later_layers(self.device)
        super().__init__(model, "AutoModel")
        self.longest = self.files.longest or self.longest
        self.message_format = self.files.message_format
        if not self.files.modules and self.tokenizer.chat_template:
            self.message_format = "flat"

    @bentobelt.method(batch=by_length())
    def embed(self, texts: Annotated[list[Text], FEW], prompt_name: str | None = None) -> list[Embedded]:
        """An embedding for each text, after the model's prompt of this name. A long text is cut to fit the model."""
        if prompt_name is not None and prompt_name not in self.files.prompts:
            known = ", ".join(self.files.prompts) or "none"
            raise bentobelt.InvalidRequest(f"prompt_name: this model's prompts are {known}", "prompt_name")
        prompt = self.files.default_prompt if prompt_name is None else self.files.prompts[prompt_name]
        encoded = self.tokenize_as_chats(prompt, texts) if self.message_format else self.tokenize(prompt, texts)
        skipped = self.prompt_length(prompt) if prompt and not self.pools_prompt and not self.message_format else 0
        results = []
        for inputs in self.batches(encoded, self.tokenizer.pad_token_id or 0):
            states = self.network(**inputs).last_hidden_state.float()
            for own, count in zip(states, inputs["attention_mask"].sum(1).tolist(), strict=True):
                results.append(Embedded(embedding=self.vector(own[: max(1, count)], count, skipped), tokens=count))
        return results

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
        (tokens,) = self.tokenize(prompt, [""])["input_ids"]
        return len(tokens) - 1 if tokens[-1] in self.tokenizer.all_special_ids else len(tokens)

    def tokenize(self, prompt: str, texts: list[str]) -> Any:
        texts = [(prompt + text).lower() if self.files.lowercase else prompt + text for text in texts]
        return self.tokenizer(texts, truncation=True, max_length=self.longest, return_attention_mask=True)

    def tokenize_as_chats(self, prompt: str, texts: list[str]) -> Any:
        """A text that is cut still ends as the template does, since that is where such models are pooled."""
        rows = [self.chat_tokens(prompt, text) for text in texts]
        if max(map(len, rows)) > self.longest:
            samples = [self.chat_tokens(prompt, text)[::-1] for text in ("0", "1 2 3 4")]
            ending = list(os.path.commonprefix(samples))[::-1]
            rows = [row[: self.longest - len(ending)] + ending if len(row) > self.longest else row for row in rows]
        return {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}

    def chat_tokens(self, prompt: str, text: str) -> list[Any]:
        def message(role: str, content: str) -> dict[str, Any]:
            parts = [{"type": "text", "text": content}]
            return {"role": role, "content": content if self.message_format == "flat" else parts}

        messages = [message("system", prompt), message("user", text)] if prompt else [message("user", text)]
        rendered = self.tokenizer.apply_chat_template(messages, tokenize=False, **self.files.template_options)
        rendered = rendered.lower() if self.files.lowercase else rendered
        return list(self.tokenizer.encode(rendered, add_special_tokens=False, verbose=False))
