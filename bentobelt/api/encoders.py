"""The routes of embedding and reranking models."""

import base64
import secrets
from typing import Any

import numpy as np
from anyio.to_thread import run_sync
from starlette.responses import Response

from bentobelt.api.bodies import EmbeddingBody, RerankBody
from bentobelt.errors import InvalidRequest
from bentobelt.runtime.replies import json_response
from bentobelt.runtime.runner import Runner


def _split(rows: list[Any], name: str) -> tuple[list[Any], dict[str, int]]:
    """A row is a value, or a mapping that has the value under `name`, and its `tokens`."""
    tokens = sum(row["tokens"] for row in rows if isinstance(row, dict))
    values = [row[name] if isinstance(row, dict) else row for row in rows]
    return values, {"prompt_tokens": tokens, "total_tokens": tokens}


async def embed(runner: Runner, body: EmbeddingBody) -> Response:
    vectors, usage = _split(
        await runner.embed.async_run([body.input] if isinstance(body.input, str) else body.input), "embedding"
    )
    if body.dimensions not in (None, len(vectors[0])):
        raise InvalidRequest(f"dimensions: this model's embeddings have {len(vectors[0])}", "dimensions")

    def reply() -> Response:
        arrays = (np.asarray(vector, "<f4") for vector in vectors)
        encoded = (
            base64.b64encode(each.tobytes()).decode() if body.encoding_format == "base64" else each.tolist()
            for each in arrays
        )
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        return json_response({"object": "list", "model": runner.name, "data": data, "usage": usage})

    return reply() if len(vectors) <= 8 else await run_sync(reply)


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
