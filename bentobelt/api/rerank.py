"""Reranking, in the shapes of Jina and Cohere's first version, of Cohere's second, and of TEI."""

import math
import secrets
import sys
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt
from starlette.responses import Response

from bentobelt.api import rows
from bentobelt.api.body import Body
from bentobelt.api.rows import MAX_CHARACTERS, MAX_TEXTS, Text
from bentobelt.errors import InvalidRequest
from bentobelt.generation.validation import Fields, Hint
from bentobelt.runtime.runner import Runner
from bentobelt.serving.http.replies import json_response

DocumentText = Annotated[str, Field(max_length=MAX_CHARACTERS)]


class Document(Fields):
    text: DocumentText


class RerankBody(Body):
    query: Text
    documents: list[DocumentText | Document] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    top_n: StrictInt | None = Field(None, ge=1)
    return_documents: bool = True
    max_tokens_per_doc: StrictInt | None = Field(None, ge=1)
    truncate: bool | None = None
    instruction: str | None = Field(None, max_length=4096)
    priority: Hint = None


class SecondRerankBody(RerankBody):
    return_documents: bool = False


class TeiRerankBody(Body):
    query: Text
    texts: list[DocumentText] = Field(min_length=1, max_length=MAX_TEXTS, fail_fast=True)
    return_text: bool = False
    raw_scores: bool = False
    truncate: bool | None = None
    truncation_direction: Literal["right", "Right"] = "right"


async def rerank(runner: Runner, body: RerankBody) -> Response:
    texts = [each if isinstance(each, str) else each.text for each in body.documents]
    pairs = [(body.query, text) for text in texts]
    limit = body.max_tokens_per_doc
    can_cut = rows.takes(runner, "score", "max_tokens_per_doc")
    options = {"truncate": body.truncate, "instruction": body.instruction}
    scored = await rows.call(
        runner, "score", "documents", pairs, **options, max_tokens_per_doc=limit if can_cut else None
    )
    longest = max(rows.token_counts(scored), default=0)
    if limit and not can_cut and longest > limit:
        message = f"max_tokens_per_doc: this model's runner cannot cut documents, and a pair has {longest} tokens"
        raise InvalidRequest(message, "max_tokens_per_doc")
    results = []
    for index, score in _best_first(scored)[: body.top_n]:
        result: dict[str, Any] = {"index": index, "relevance_score": score}
        if body.return_documents:
            result["document"] = {"text": texts[index]}
        results.append(result)
    head = {"id": f"rerank-{secrets.token_hex(12)}", "model": runner.name}
    return json_response(head | {"results": results, "usage": rows.usage(scored)})


async def rerank_as_tei(runner: Runner, body: TeiRerankBody) -> Response:
    # TEI's clients send `truncate` unasked, so a runner that lacks it fits a pair in its own way.
    truncate = body.truncate if rows.takes(runner, "score", "truncate") else None
    scored = await rows.call(runner, "score", "texts", [(body.query, text) for text in body.texts], truncate=truncate)
    results = []
    for index, score in _best_first(scored):
        result: dict[str, Any] = {"index": index, "score": _logit(score) if body.raw_scores else score}
        if body.return_text:
            result["text"] = body.texts[index]
        results.append(result)
    return json_response(results)


def _best_first(scored: list[Any]) -> list[tuple[int, float]]:
    return sorted(enumerate(map(float, rows.values(scored, "score"))), key=lambda each: -each[1])


def _logit(probability: float) -> float:
    return math.log(max(probability, sys.float_info.min) / max(1 - probability, sys.float_info.epsilon))
