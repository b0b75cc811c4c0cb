"""The routes of embedding and reranking models."""

import base64
import inspect
import secrets
from typing import Any

import numpy as np
from anyio.to_thread import run_sync
from numpy.typing import NDArray
from starlette.responses import Response

from bentobelt.api.bodies import EmbeddingBody, RerankBody
from bentobelt.errors import BentobeltError, InvalidRequest
from bentobelt.runtime.runnable import methods
from bentobelt.runtime.runner import Runner
from bentobelt.serving.replies import json_response, listing
from bentobelt.serving.values import sendable


def _split(rows: list[Any], name: str) -> tuple[list[Any], dict[str, int]]:
    """A row is a value, or a mapping that has the value under `name`, and its `tokens`."""
    tokens = sum(row["tokens"] for row in rows if isinstance(row, dict))
    values = [row[name] if isinstance(row, dict) else row for row in rows]
    return values, {"prompt_tokens": tokens, "total_tokens": tokens}


async def embed(runner: Runner, body: EmbeddingBody) -> Response:
    options = {} if body.prompt_name is None else {"prompt_name": body.prompt_name}
    if options and "prompt_name" not in inspect.signature(methods(runner.runnable)["embed"].function).parameters:
        raise InvalidRequest("prompt_name: this model's runner has no prompts", "prompt_name")
    texts = [body.input] if isinstance(body.input, str) else body.input
    vectors, usage = _split(sendable(await runner.embed.async_run(texts, **options)), "embedding")
    if body.dimensions and body.dimensions > len(vectors[0]):
        raise InvalidRequest(f"dimensions: this model's embeddings have only {len(vectors[0])}", "dimensions")

    def item(index: int) -> dict[str, Any]:
        vector = _shortened(_finite(vectors[index]), body.dimensions)
        encoded = base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    def reply() -> Response:
        return listing({"object": "list", "model": runner.name, "usage": usage}, "data", map(item, range(len(vectors))))

    return reply() if len(vectors) <= 8 else await run_sync(reply)


def _finite(values: Any) -> NDArray[np.float32]:
    array = np.asarray(values, "<f4")
    if not np.isfinite(array).all():
        raise BentobeltError("the model gave no usable embedding: it holds NaN or infinity")
    return array


def _shortened(vector: NDArray[np.float32], dimensions: int | None) -> NDArray[np.float32]:
    """As OpenAI does it: the first entries, scaled back to length 1 if the whole had that length."""
    if dimensions in (None, len(vector)):
        return vector
    start = vector[:dimensions]
    is_normalized = abs(np.linalg.norm(vector) - 1) < 0.01
    return start / np.float32(max(float(np.linalg.norm(start)), 1e-12)) if is_normalized else start


async def rerank(runner: Runner, body: RerankBody) -> Response:
    scores, usage = _split(
        await runner.score.async_run([(body.query, document) for document in body.documents]), "score"
    )
    results = [
        {"index": index, "relevance_score": float(scores[index])}
        | ({"document": {"text": body.documents[index]}} if body.return_documents else {})
        for index in sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n]
    ]
    return json_response(
        {"id": f"rerank-{secrets.token_hex(12)}", "model": runner.name, "results": results, "usage": usage}
    )
