"""Text generation with continuous batching. Its concurrency is the setting `max_running`."""

from collections.abc import AsyncIterator
from contextlib import aclosing

import bentobelt


class TextGeneration(bentobelt.LanguageModel):
    @bentobelt.method(self_scheduled=True)
    async def generate(
        self, prompt: str, max_tokens: int = 256, temperature: float | None = None, seed: int | None = None
    ) -> AsyncIterator[str]:
        """Answer one message, in the same steps as the requests to the OpenAI routes."""
        messages = [{"role": "user", "content": prompt}]
        texts = self.stream_text(messages, max_tokens=max_tokens, temperature=temperature, seed=seed)
        async with aclosing(texts):
            async for text in texts:
                yield text
