"""The texts that embedding and reranking runners take, and the rows that they return."""

import inspect
from typing import Annotated, Any

from pydantic import Field

from bentobelt.errors import InvalidRequest, InvalidRow
from bentobelt.runtime.runner import Runner, served_model_of
from bentobelt.serving.http.values import sendable

MAX_TEXTS = 2048  # in one request
MAX_CHARACTERS = 2**17  # in each
Text = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]


def values(rows: list[Any], name: str) -> list[Any]:
    """A row is a value, or a mapping that has the value under `name`, and its `tokens`."""
    return [row[name] if isinstance(row, dict) else row for row in rows]


def token_counts(rows: list[Any]) -> list[int]:
    return [row["tokens"] for row in rows if isinstance(row, dict)]


def takes(runner: Runner, method: str, option: str) -> bool:
    return option in inspect.signature(served_model_of(runner).spec.methods[method].function).parameters


async def call(runner: Runner, method: str, field: str, rows: list[Any], **options: Any) -> list[Any]:
    """`field` is the request's name for the rows. An option that is None is left to the runner."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given:
        if not takes(runner, method, name):
            raise InvalidRequest(f"{name}: this model's runner does not take it", name)
    try:
        results: list[Any] = sendable(await getattr(runner, method).async_run(rows, **given))
    except InvalidRow as error:
        raise InvalidRow(field, error.index, error.reason) from None
    return results


def usage(rows: list[Any]) -> dict[str, int]:
    tokens = sum(token_counts(rows))
    return {"prompt_tokens": tokens, "total_tokens": tokens}
