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

MAX_VECTORS_ON_THE_LOOP = 8  # a reply with more is written on a worker thread


def _values(rows: list[Any], name: str) -> list[Any]:
    """A row is a value, or a mapping that has the value under `name`, and its `tokens`."""
    return [row[name] if isinstance(row, dict) else row for row in rows]


def _usage(rows: list[Any]) -> dict[str, int]:
    tokens = sum(row["tokens"] for row in rows if isinstance(row, dict))
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _takes_prompt_name(runner: Runner) -> bool:
    function = methods(runner.runnable)["embed"].function
    return "prompt_name" in inspect.signature(function).parameters


async def embed(runner: Runner, body: EmbeddingBody) -> Response:
    options = {}
    if body.prompt_name is not None:
        if not _takes_prompt_name(runner):
            raise InvalidRequest("prompt_name: this model's runner has no prompts", "prompt_name")
        options["prompt_name"] = body.prompt_name
    texts = [body.input] if isinstance(body.input, str) else body.input
    rows = sendable(await runner.embed.async_run(texts, **options))
    usage = _usage(rows)
    vectors = _values(rows, "embedding")
    if body.dimensions and body.dimensions > len(vectors[0]):
        raise InvalidRequest(f"dimensions: this model's embeddings have only {len(vectors[0])}", "dimensions")

    def item(index: int) -> dict[str, Any]:
        vector = _shortened(_finite(vectors[index]), body.dimensions)
        encoded = base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    def write() -> Response:
        head = {"object": "list", "model": runner.name, "usage": usage}
        return listing(head, "data", map(item, range(len(vectors))))

    if len(vectors) <= MAX_VECTORS_ON_THE_LOOP:
        return write()
    return await run_sync(write)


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
    if not is_normalized:
        return start
    length = max(float(np.linalg.norm(start)), 1e-12)
    return start / np.float32(length)


async def rerank(runner: Runner, body: RerankBody) -> Response:
    rows = await runner.score.async_run([(body.query, document) for document in body.documents])
    scores = _values(rows, "score")
    best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
    results = []
    for index in best_first[: body.top_n]:
        result: dict[str, Any] = {"index": index, "relevance_score": float(scores[index])}
        if body.return_documents:
            result["document"] = {"text": body.documents[index]}
        results.append(result)
    return json_response(
        {"id": f"rerank-{secrets.token_hex(12)}", "model": runner.name, "results": results, "usage": _usage(rows)}
    )
