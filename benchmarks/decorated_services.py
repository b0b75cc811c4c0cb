"""Two services as BentoML's users write them. DECORATOR names the package whose `service` they get."""

import importlib
import os

import bentoml
import numpy as np
import PIL.Image

service = importlib.import_module(os.environ["DECORATOR"]).service


@service(http={"host": "127.0.0.1"})
class MiniLM:
    def __init__(self) -> None:
        from sentence_transformers import SentenceTransformer

        self.model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")

    @bentoml.api(batchable=True, max_batch_size=64)
    def embed(self, texts: list[str]) -> np.ndarray:
        return self.model.encode(texts)


@service(http={"host": "127.0.0.1"})
class ResNet:
    def __init__(self) -> None:
        from transformers import pipeline

        self.pipeline = pipeline("image-classification", "microsoft/resnet-50", device="cpu")

    @bentoml.api(batchable=True, max_batch_size=16, route="/embed")
    def label(self, images: list[PIL.Image.Image]) -> list[str]:
        return [labels[0]["label"] for labels in self.pipeline(images, batch_size=len(images))]
