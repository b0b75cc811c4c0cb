"""A pipeline over three models on one device: embed, rerank, then stream an answer.

bentoml serve examples.answer:Service
"""

from collections.abc import AsyncIterator
from typing import Annotated

import numpy as np
from pydantic import Field

import bentobelt
from runners.embedding import Embedding
from runners.reranking import Reranking
from runners.text_generation import TextGeneration

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"

embedder = bentobelt.Runner(Embedding, init={"model": bentobelt.Model(EMBEDDER, EMBEDDER, "embedding")})
reranker = bentobelt.Runner(Reranking, init={"model": bentobelt.Model(RERANKER, RERANKER, "reranking")})
writer = bentobelt.Runner(TextGeneration)


async def answer(
    question: str, documents: Annotated[list[str], Field(min_length=1, max_length=1000)]
) -> AsyncIterator[str]:
    """Answer the question from the document that fits it best."""
    query, *vectors = [row["embedding"] for row in await embedder.embed.async_run([question, *documents])]
    nearest = [documents[index] for index in np.argsort(-np.dot(vectors, query))[:8]]
    scores = await bentobelt.fan_out(lambda document: reranker.score.async_run([(question, document)]), nearest)
    best = nearest[np.argmax([rows[0]["score"] for rows in scores])]
    async for text in writer.generate.async_stream(f"{best}\n\n{question}", max_tokens=64, temperature=0):
        yield text


Service = bentobelt.service(embedder, reranker, writer, answer, name="answer")
