"""What a model can be for. `service.py` gives each of these its Runnable."""

from typing import Literal

Task = Literal[
    "generation",
    "embedding",
    "reranking",
    "classification",
    "seq2seq",
    "token-classification",
    "zero-shot-classification",
    "image-classification",
    "object-detection",
    "transcription",
]
