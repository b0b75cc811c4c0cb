"""The texts that embedding and reranking runners take, and the rows that they return."""

from typing import Annotated, Any

from pydantic import Field

MAX_TEXTS = 2048  # in one request
MAX_CHARACTERS = 2**17  # in each
Text = Annotated[str, Field(min_length=1, max_length=MAX_CHARACTERS)]


def values(rows: list[Any], name: str) -> list[Any]:
    """A row is a value, or a mapping that has the value under `name`, and its `tokens`."""
    return [row[name] if isinstance(row, dict) else row for row in rows]


def token_counts(rows: list[Any]) -> list[int]:
    return [row["tokens"] for row in rows if isinstance(row, dict)]


def usage(rows: list[Any]) -> dict[str, int]:
    tokens = sum(token_counts(rows))
    return {"prompt_tokens": tokens, "total_tokens": tokens}
