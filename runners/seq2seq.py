"""Text to text: T5, BART and Marian with continuous batching, and any other model through `model.generate`."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Annotated, Any

from pydantic import Field

import bentobelt
from runners.encoder import Text
from runners.pretrained import load


def seq2seq_for(model: bentobelt.Model) -> type[bentobelt.Runnable]:
    return TextToText if model.is_tuned_encoder_decoder else Seq2Seq


class TextToText(bentobelt.TextToTextModel):
    @bentobelt.method(self_scheduled=True)
    async def stream(self, prompt: Text, max_tokens: Annotated[int, Field(ge=1)] = 256) -> AsyncIterator[str]:
        """The model's answer, a word at a time. If its files ask for beams, it is known only at the end."""
        async with aclosing(self.stream_text(prompt, max_tokens=max_tokens)) as texts:
            async for text in texts:
                yield text


class Seq2Seq(bentobelt.Runnable):
    """`model.generate` as a stream that takes turns and can be cancelled."""

    def __init__(self, model: bentobelt.Model) -> None:
        self.tokenizer, self.network, self.longest = load(self, model, "AutoModelForSeq2SeqLM")

    def count_tokens(self, prompt: str, *_: object, **__: object) -> int:
        return len(self.tokenizer.encode(prompt, verbose=False))

    @bentobelt.method(concurrency=4, count_tokens=count_tokens)
    def stream(self, prompt: Text, max_tokens: Annotated[int, Field(ge=1, le=1024)] = 256) -> Iterator[str]:
        """The model's answer, a word at a time. If its files ask for beams, it is known only at the end."""
        from transformers import TextStreamer

        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.device)
        count = inputs.input_ids.shape[1]
        if count > self.longest:
            raise bentobelt.InvalidRequest(f"prompt has {count} tokens, over the model's limit of {self.longest}")

        def generate(emit: Callable[[str], None]) -> None:
            class Streamer(TextStreamer):
                def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                    emit(text)

            streamer = Streamer(self.tokenizer, skip_prompt=True, skip_special_tokens=True)
            self.network.generate(**inputs, streamer=streamer, max_new_tokens=max_tokens)

        def search(emit: Callable[[str], None]) -> None:
            def share_device(_: Any, scores: Any) -> Any:
                emit("")
                return scores

            tokens = self.network.generate(**inputs, logits_processor=[share_device], max_new_tokens=max_tokens)
            emit(self.tokenizer.decode(tokens[0], skip_special_tokens=True))

        yield from bentobelt.stream_callbacks(
            search if (self.network.generation_config.num_beams or 1) > 1 else generate
        )
