"""Validating what a caller sent, and saying in one line what is wrong with it."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from bentobelt.errors import InvalidRequest

MAX_FIELDS = 64  # of an object
MAX_ENTRIES = 1024  # of a mapping that is a field's value
MAX_PROBLEMS = 16  # that are looked through for the one to report
Hint = Any  # for a known field that changes no answer, and is not read
Parsed = TypeVar("Parsed", bound=BaseModel)


class Fields(BaseModel):
    """A null is the same as a field left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        _check_size(data)
        return {name: value for name, value in data.items() if value is not None}


def _check_size(fields: dict[str, Any]) -> None:
    """pydantic lists a complaint for every entry, which for millions of them takes gigabytes."""
    if len(fields) > MAX_FIELDS:
        raise ValueError(f"an object is over the limit of {MAX_FIELDS} entries")
    for name, value in fields.items():
        if isinstance(value, dict) and len(value) > MAX_ENTRIES:
            raise ValueError(f"{name} is over the limit of {MAX_ENTRIES} entries")


def parse(kind: type[Parsed], data: bytes | dict[str, Any]) -> Parsed:
    try:
        if isinstance(data, bytes):
            return kind.model_validate_json(data)
        return kind.model_validate(data)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)[:MAX_PROBLEMS]
        raise _refusal(max(problems, key=_relevance)) from None


def _relevance(problem: ErrorDetails) -> tuple[int, bool]:
    """Of a union's complaints, the deepest that is not about the type is about the member that was meant."""
    is_about_the_value = not problem["type"].endswith("_type")
    return len(problem["loc"]), is_about_the_value


def _refusal(problem: ErrorDetails) -> InvalidRequest:
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden":
        message = "this parameter is not supported"
    param = ".".join(part for part in map(str, problem["loc"]) if not _names_a_type(part))
    if not param:
        return InvalidRequest(message)
    return InvalidRequest(f"{param}: {message}", param)


def _names_a_type(part: str) -> bool:
    """pydantic puts a union's member into the path, as in `stop.list[constrained-str].0`."""
    return "[" in part or "constrained-" in part
