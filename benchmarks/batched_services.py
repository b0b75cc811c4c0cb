"""The same two models behind bentobelt's batcher and behind BentoML's."""

import time
from typing import Any

import bentoml

import bentobelt
from runners.embedding import Embedded, Embedding

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MODEL = bentobelt.Model(MINILM, MINILM, "embedding")


def fake(texts: list[str]) -> list[int]:
    time.sleep(0.020 + 0.001 * len(texts))
    return [len(text) for text in texts]


class Fake(bentobelt.Runnable):
    @bentobelt.method(batch=bentobelt.Batching(max_size=64))
    def embed(self, texts: list[str]) -> list[int]:
        return fake(texts)


@bentoml.service(http={"host": "127.0.0.1"}, logging={"access": {"enabled": False}})
class StockFake:
    @bentoml.api(batchable=True, max_batch_size=64)
    def embed(self, texts: list[str]) -> list[int]:
        return fake(texts)


@bentoml.service(http={"host": "127.0.0.1"}, logging={"access": {"enabled": False}})
class StockMiniLM:
    def __init__(self) -> None:
        import torch

        self.model: Any = object.__new__(Embedding)  # the runner's own code, with nothing around it
        vars(self.model).update(device=torch.device("cpu"), settings=bentobelt.Settings())
        self.model.__init__(MODEL)
        self.model.network.requires_grad_(False)

    @bentoml.api(batchable=True, max_batch_size=64)
    def embed(self, texts: list[str]) -> list[Embedded]:
        return list(self.model.embed(texts))


OurFake = bentobelt.service(Fake)
OurMiniLM = bentobelt.service(bentobelt.Runner(Embedding, init={"model": MODEL}))
