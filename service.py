"""This Bento: a runner for each model that the settings name, and the OpenAI routes over them."""

import bentobelt
from runners.classification import Classification, ZeroShotClassification
from runners.embedding import Embedding
from runners.entities import TokenClassification
from runners.images import ImageClassification, ObjectDetection
from runners.reranking import Reranking
from runners.seq2seq import Seq2Seq
from runners.speech import Transcription
from runners.text_generation import TextGeneration

RUNNABLES: dict[str, type[bentobelt.Runnable]] = {
    "generation": TextGeneration,
    "embedding": Embedding,
    "reranking": Reranking,
    "classification": Classification,
    "seq2seq": Seq2Seq,
    "token-classification": TokenClassification,
    "zero-shot-classification": ZeroShotClassification,
    "image-classification": ImageClassification,
    "object-detection": ObjectDetection,
    "transcription": Transcription,
}

runners = [
    bentobelt.Runner(RUNNABLES[model.task], init={"model": model}, name=model.name)
    for model in bentobelt.configured_models()
]

Service = bentobelt.service(*runners, name="bentobelt", app=bentobelt.openai_app(runners, RUNNABLES))
