"""What a caller may ask of a language model, in OpenAI's and vLLM's spelling. Anything else is refused."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictInt, field_validator, model_validator
from pydantic_core import from_json

from bentobelt.generation.validation import Fields, parse

MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_STOPS = 32
Name = Annotated[str, Field(max_length=512)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
ServiceTier = Literal["auto", "default", "fast", "flex", "priority", "scale"]  # only `flex` is served otherwise
Alternatives = Annotated[StrictInt, Field(ge=0, le=20)]


class NamedSchema(Fields):
    name: Name = ""
    description: str = ""
    strict: bool = True  # a schema is always enforced
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @property
    def output_schema(self) -> dict[str, Any] | None:
        if self.type == "json_object":
            return {"type": "object"}
        return self.json_schema.schema_ if self.json_schema else None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type 'json_schema', and with no other")
        return self


class StructuredOutputs(Fields):
    json_: dict[str, Any] | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None

    @property
    def output_schema(self) -> dict[str, Any] | None:
        return {"type": "object"} if self.json_object else self.json_

    @field_validator("json_", mode="before")
    @classmethod
    def _may_be_text(cls, value: Any) -> Any:
        return from_json(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingOptions(Fields):
    """Those that every dialect takes. Where the default is None, the model's generation_config.json decides."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: StrictInt | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: StrictInt | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    cache_salt: Name = ""

    def with_others(self, **others: Any) -> "Options":
        return parse(Options, self.model_dump(include=set(SamplingOptions.model_fields)) | others)


class Options(SamplingOptions):
    max_tokens: StrictInt | None = Field(None, ge=0)
    min_tokens: StrictInt = Field(0, ge=0)
    n: StrictInt = Field(1, ge=1, le=128)
    stop: Stop | Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: list[StrictInt] = Field([], max_length=256)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    close_json: bool = False
    user: Name = ""
    service_tier: ServiceTier = "auto"

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """The schema that the output is held to, however it was asked for."""
        if self.response_format and self.response_format.type != "text":
            return self.response_format.output_schema
        if self.structured_outputs:
            return self.structured_outputs.output_schema
        return None

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens

    @property
    def predicted_text(self) -> str:
        return ""

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @model_validator(mode="after")
    def _one_format(self) -> Self:
        if self.structured_outputs and self.response_format and self.response_format.type != "text":
            raise ValueError("give response_format or structured_outputs, not both")
        if self.close_json and (self.json_schema is None or self.stop):
            raise ValueError("close_json needs a JSON response_format, and no stop strings")
        return self


class TextOptions(Options):
    logprobs: Alternatives | None = None
    echo: bool = False
    num_beams: StrictInt | None = Field(None, ge=1, le=32)  # for an encoder-decoder
