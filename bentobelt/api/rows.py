"""The texts that embedding and reranking runners take, and the rows that they return."""

from typing import Annotated, Any

from pydantic import Field

from bentobelt.runtime import caller
from bentobelt.runtime.runner import Runner
from bentobelt.serving.values import sendable

MAX_TEXTS = 2048  # in one request
MAX_CHARACTERS = 2**17  # in each
Text = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]


def values(rows: list[Any], name: str) -> list[Any]:
    """A row is a value, or a mapping that has the value under `name`, and its `tokens`."""
    return [row[name] if isinstance(row, dict) else row for row in rows]


def token_counts(rows: list[Any]) -> list[int]:
    return [row["tokens"] for row in rows if isinstance(row, dict)]


async def call(runner: Runner, method: str, *args: Any, **options: Any) -> list[Any]:
    """Its rows, whose tokens are counted for the request."""
    rows: list[Any] = sendable(await getattr(runner, method).async_run(*args, **options))
    if used := caller.usage.get():
        used.count(runner.name, prompt_tokens=sum(token_counts(rows)))
    return rows


def usage(rows: list[Any]) -> dict[str, int]:
    tokens = sum(token_counts(rows))
    return {"prompt_tokens": tokens, "total_tokens": tokens}
