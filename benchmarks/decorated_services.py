"""Services as BentoML's users write them. DECORATOR names the package whose `service` they get."""

import importlib
import os
import time

import bentoml
import numpy as np
import PIL.Image

service = importlib.import_module(os.environ["DECORATOR"]).service
CONFIG = {"http": {"host": "127.0.0.1"}, "workers": int(os.environ.get("WORKERS", 1))}


@service(**CONFIG)
class MiniLM:
    def __init__(self) -> None:
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    @bentoml.api(batchable=True, max_batch_size=64)
    def embed(self, texts: list[str]) -> np.ndarray:
        return self.model.encode(texts)


@service(**CONFIG)
class ResNet:
    def __init__(self) -> None:
        from transformers import pipeline

        self.pipeline = pipeline("image-classification", "microsoft/resnet-50", device="cpu")

    @bentoml.api(batchable=True, max_batch_size=16, route="/embed")
    def label(self, images: list[PIL.Image.Image]) -> list[str]:
        return [labels[0]["label"] for labels in self.pipeline(images, batch_size=len(images))]


@service(**CONFIG)
class Python:
    @bentoml.api
    def embed(self, texts: list[str]) -> int:
        """20 ms of a core, with the GIL held."""
        end = time.thread_time() + 0.020
        total = 0
        while time.thread_time() < end:
            total += sum(number * number for number in range(500))
        return total
