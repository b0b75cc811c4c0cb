"""This Bento: a runner for each model that the settings name, and the OpenAI routes over them."""

from typing import Any

import bentobelt
from runners.classification import Classification, ZeroShotClassification
from runners.embedding import Embedding
from runners.entities import TokenClassification
from runners.images import ImageClassification, ObjectDetection
from runners.judging import reranking_for
from runners.seq2seq import seq2seq_for
from runners.speech import transcription_for
from runners.text_generation import TextGeneration

# By task: a class, or a function that picks one for the model.
RUNNABLES: dict[str, Any] = {
    "generation": TextGeneration,
    "embedding": Embedding,
    "reranking": reranking_for,
    "classification": Classification,
    "seq2seq": seq2seq_for,
    "token-classification": TokenClassification,
    "zero-shot-classification": ZeroShotClassification,
    "image-classification": ImageClassification,
    "object-detection": ObjectDetection,
    "transcription": transcription_for,
}


def runner_for(model: bentobelt.Model) -> bentobelt.Runner:
    named = RUNNABLES[model.task]
    return bentobelt.Runner(named if isinstance(named, type) else named(model), init={"model": model}, name=model.name)


runners = [runner_for(model) for model in bentobelt.configured_models()]

app = bentobelt.openai_app(runners, RUNNABLES)

Service = bentobelt.service(*runners, name="bentobelt", app=app, image=bentobelt.project_image())
