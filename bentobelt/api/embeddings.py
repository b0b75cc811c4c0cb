"""POST /v1/embeddings."""

import base64
from typing import Annotated, Any, Literal

import numpy as np
from anyio.to_thread import run_sync
from numpy.typing import NDArray
from pydantic import Field, StrictInt, model_validator
from starlette.responses import Response

from bentobelt.api import rows
from bentobelt.api.body import Body
from bentobelt.api.rows import MAX_TEXTS, Text
from bentobelt.errors import BentobeltError, InvalidRequest
from bentobelt.generation.options import Name
from bentobelt.runtime.runner import Runner
from bentobelt.serving.http.replies import listing

MAX_VECTORS_ON_THE_LOOP = 8  # a reply with more is written on a worker thread
Texts = Annotated[list[Text], Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)]


class EmbeddingBody(Body):
    input: Text | Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: StrictInt | None = Field(None, ge=1)
    prompt_name: Name | None = None
    truncate: bool | None = None
    user: Name = ""

    @model_validator(mode="before")
    @classmethod
    def _no_token_ids(cls, data: Any) -> Any:
        given = data.get("input") if isinstance(data, dict) else None
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            raise ValueError("input must be text, not token ids (in LangChain, set check_embedding_ctx_length=False)")
        return data


async def embed(runner: Runner, body: EmbeddingBody) -> Response:
    texts = [body.input] if isinstance(body.input, str) else body.input
    results = await rows.call(runner, "embed", "input", texts, prompt_name=body.prompt_name, truncate=body.truncate)
    usage = rows.usage(results)
    vectors = rows.values(results, "embedding")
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
