"""Two ways to serve a model without bentobelt, each behind just enough of /v1/completions to be measured."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import bentoml
import torch
import transformers
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from bentobelt.kernels.cpu.isa import ISA

SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 40}
models = Starlette(routes=[Route("/v1/models", lambda _: JSONResponse({"data": [{"id": "peer"}]}))])


class Peer:
    def __init__(self) -> None:
        dtype = torch.bfloat16 if ISA.pairs else torch.float32  # whichever torch is faster in
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["MODEL"])
        self.model = transformers.AutoModelForCausalLM.from_pretrained(os.environ["MODEL"], dtype=dtype)

    def start(self, prompt: list[int], count: int, tokens: asyncio.Queue[int]) -> None:
        raise NotImplementedError

    @bentoml.api(route="/v1/completions")
    async def complete(self, prompt: str, max_tokens: int) -> AsyncIterator[str]:
        tokens: asyncio.Queue[int] = asyncio.Queue()
        self.start(self.tokenizer.encode(prompt), max_tokens, tokens)
        for _ in range(max_tokens):
            yield f"data: {json.dumps({'choices': [{'text': self.tokenizer.decode(await tokens.get())}]})}\n\n"
        yield f"data: {json.dumps({'usage': {'completion_tokens': max_tokens}})}\n\n"


@bentoml.asgi_app(models)
@bentoml.service(traffic={"timeout": 3600}, http={"host": "127.0.0.1"})
class Stock(Peer):
    """`model.generate`, for one caller at a time."""

    thread = ThreadPoolExecutor(1)

    def start(self, prompt: list[int], count: int, tokens: asyncio.Queue[int]) -> None:
        loop = asyncio.get_running_loop()

        class Streamer(transformers.generation.BaseStreamer):
            def put(self, value: torch.Tensor) -> None:
                if value.ndim == 1:  # not the prompt
                    loop.call_soon_threadsafe(tokens.put_nowait, int(value))

            def end(self) -> None:
                pass

        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        self.thread.submit(self.model.generate, torch.tensor([prompt]), streamer=Streamer(), **lengths, **SAMPLING)


@bentoml.asgi_app(models)
@bentoml.service(traffic={"timeout": 3600}, http={"host": "127.0.0.1"})
class Continuous(Peer):
    """transformers' own continuous batching."""

    def __init__(self) -> None:
        super().__init__()
        sizes = transformers.ContinuousBatchingConfig(
            page_size=32, num_blocks=1024, max_batch_tokens=256, max_requests_per_batch=64
        )
        self.batcher = self.model.init_continuous_batching(transformers.GenerationConfig(**SAMPLING), sizes)
        self.batcher.start()

    def start(self, prompt: list[int], count: int, tokens: asyncio.Queue[int]) -> None:
        sent = 0

        def deliver(output: Any) -> None:
            nonlocal sent
            for token in output.generated_tokens[sent:]:
                tokens.put_nowait(token)
                sent += 1

        name = os.urandom(8).hex()
        self.batcher.register_result_handler(name, deliver)
        self.batcher.add_request(prompt, name, count, streaming=True, eos_token_id=-1)
