"""Settings, read from arguments or flags, then BENTOBELT_* variables, then .env, then a YAML file."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from bentobelt.errors import StartupError
from bentobelt.settings import keys
from bentobelt.settings.keys import KEY_SETTINGS, Key
from bentobelt.settings.sources import read_sources, refuse_unknown, without_blanks
from bentobelt.task import Task

MAX_BODY_BYTES = 16 * 2**20

Dtype = Literal["auto", "bfloat16", "float16", "float32", "int16", "int8", "int4"]
LogLevel = Literal["debug", "info", "warning", "error"]
CacheDtype = Literal["auto", "int8"]
Revision = Annotated[str, Field(pattern=r"^\w[\w./+-]*$")]
Slots = Annotated[int, Field(ge=1, le=4096)]
CacheTokens = Annotated[int, Field(ge=32)]
StateSlots = Annotated[int, Field(ge=2)]
Layers = Annotated[int, Field(ge=0)]
Context = Annotated[int, Field(ge=8)]
Images = Literal["auto", "off"]
ImageTokens = Annotated[int, Field(ge=64, le=16384)]
Host = Annotated[str, Field(pattern=r"^([\w.-]+|\[[0-9a-fA-F:]+\])(:\d+)?$")]


def _as_list(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return json.loads(value)
    items = [each.strip() for each in value.split(",") if each.strip()]
    return items or [value.strip(", ")]  # "," is not "no keys"


def _as_mapping(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return json.loads(value)
    mapping = {}
    for item in _as_list(value):
        name, _, given = item.partition("=")
        mapping[name.strip()] = given
    return mapping


def _in_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _as_names(value: Any) -> Any:
    mapping = _as_mapping(value)
    is_plain = isinstance(value, str) and not value.lstrip().startswith("{")
    if is_plain and (len(mapping) < len(_as_list(value)) or not all(mapping.values())):
        raise ValueError("give each as NAME=VALUE, and no name twice")
    return mapping


def _as_named_keys(value: Any) -> Any:
    return _as_names(value) if value else {}


ModelName = Annotated[str, Field(min_length=1, max_length=256)]
Location = Annotated[str, BeforeValidator(_as_text), Field(min_length=1)]
Adapters = Annotated[dict[ModelName, Location], BeforeValidator(_as_names)]
KeyName = Annotated[str, Field(pattern=r"^[\w.@-]{1,64}$")]


class NamedKey(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True)

    key: Key = Field(repr=False)
    tokens_per_minute: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_key_alone(cls, entry: Any) -> Any:
        return without_blanks(entry) if isinstance(entry, dict) else {"key": entry}


class ExtraModel(BaseModel):
    """What it leaves out is as for the first model, but for its task, name, revision, template, drafts and adapters."""

    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, coerce_numbers_to_str=True)

    model: str
    task: Task | None = None
    name: str | None = None
    revision: Revision | None = None
    trust_remote_code: bool | None = None
    dtype: Dtype | None = None
    kv_cache_dtype: CacheDtype | None = None
    max_running: Slots | None = None
    kv_cache_tokens: CacheTokens | None = None
    state_slots: StateSlots | None = None
    max_context: Context | None = None
    cpu_layers: Layers | None = None
    chat_template: str | None = None
    images: Images | None = None
    max_image_tokens: ImageTokens | None = None
    draft_model: str | None = None
    adapters: Adapters | None = None
    truncate: bool | None = None
    on_demand: bool | None = None
    unload_after_s: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, entry: Any) -> Any:
        if isinstance(entry, str):
            return {"model": entry}
        if isinstance(entry, dict):
            return without_blanks(entry)
        return entry


class Settings(BaseSettings):
    """Raises StartupError, in one line, for a setting that is unknown or out of range."""

    model_config = SettingsConfigDict(
        frozen=True, allow_inf_nan=False, str_strip_whitespace=True, coerce_numbers_to_str=True
    )

    model: str = Field(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        min_length=1,
        description="A hub id, a folder, a GGUF file, or ORG/REPO:Q4_K_M",
    )
    task: Task | None = Field(None, description="What the model is for; detected by default")
    name: str | None = Field(None, description="What requests call the model; by default its hub id or folder name")
    revision: Revision | None = Field(None, description="A branch, tag or commit on the hub; by default main")
    extra_models: Annotated[list[ExtraModel], BeforeValidator(_as_list)] = Field(
        [], description="More models to serve, with commas between them"
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with a model")
    dtype: Dtype = Field("auto", description="The precision of the weights; int8 and int4 quantize at load")
    kv_cache_dtype: CacheDtype = Field("auto", description="int8 halves the KV cache")
    chat_template: str | None = Field(None, description="A Jinja file, or its text, to replace the chat template")
    special_tokens_in_messages: bool = Field(
        False, description="Tokenize text such as <|im_end|> in a message as a special token"
    )
    images: Images = Field("auto", description="off leaves a language model's vision tower unloaded")
    max_image_tokens: ImageTokens = Field(4096, description="A larger image is scaled down to this many tokens")
    image_hosts: Annotated[list[Host], BeforeValidator(_as_list)] = Field(
        [], description="Hosts from which an image's URL may be fetched, each as NAME or NAME:PORT"
    )
    adapters: Adapters = Field({}, description="LoRA adapters of the model, each as NAME=FOLDER or NAME=HUB_ID")
    truncate: bool = Field(False, description="Truncate a text that is too long for an encoder")
    on_demand: bool = Field(False, description="Load models lazily, and unload them when memory is needed")
    unload_after_s: PositiveFloat = Field(300, description="Unload an on-demand model after this much idle time")
    max_memory: Annotated[ByteSize, Field(ge=10**6)] | None = Field(
        None, description="The memory budget of each device, such as 6GB; by default what is free at the start"
    )

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto takes the GPUs, if there are any")
    replicas: PositiveInt | None = Field(None, description="Copies of each model; by default one for each GPU")
    balance: Literal["round_robin", "least_loaded"] | None = Field(
        None, description="Load balancing; by default least_loaded"
    )
    threads: PositiveInt | None = Field(
        None, description="CPU threads in all; by default the cores, within a container's quota"
    )
    concurrency: Annotated[dict[str, PositiveInt], BeforeValidator(_as_mapping)] = Field(
        {}, description="Override a method's concurrency: stream=8 or MyModel.stream=8"
    )
    max_waiting: PositiveInt = Field(2048, description="The length of each queue; further calls get a 429")

    max_running: Slots = Field(64, description="The most sequences that are generated at once")
    kv_cache_tokens: CacheTokens | None = Field(None, description="The KV cache's size; by default from free memory")
    state_slots: StateSlots | None = Field(None, description="Recurrent states that a hybrid keeps; the same default")
    max_context: Context | None = Field(None, description="The context length; by default the model's")
    cpu_layers: Layers | None = Field(
        None, description="Beside a GPU, the layers whose experts or weights stay in RAM; by default as few as must"
    )
    step_tokens: int | None = Field(
        None, ge=1, le=65536, description="The most tokens in a step; by default 512, or 2048 to 8192 on a GPU"
    )
    target_gap_ms: PositiveFloat = Field(150, description="The target inter-token latency, which sizes prefill chunks")
    min_tokens_per_s: float = Field(0, ge=0, description="Start no stream that would slow all below this")
    speculation: Literal["auto", "off"] = Field("auto", description="Speculative decoding")
    draft_model: str | None = Field(None, description="A small model for speculative decoding")
    fill: int = Field(0, ge=0, description="Hold generation requests until this many wait")
    flush_after_s: PositiveFloat = Field(1, description="With fill: start anyway after this long with no arrival")

    api_keys: Annotated[list[Key], BeforeValidator(_as_list)] = Field(
        [], repr=False, description="If set, every request needs one of these keys"
    )
    named_keys: Annotated[dict[KeyName, NamedKey], BeforeValidator(_as_named_keys)] = Field(
        {}, repr=False, description="More keys, each as NAME=KEY. For a rate limit, give JSON with tokens_per_minute"
    )
    admin_key: Key | None = Field(None, repr=False, description="The key that may add and replace models")
    cors_origins: Annotated[list[str], BeforeValidator(_as_list)] = Field(
        [], description="Origins that may call the service from a browser"
    )
    max_body_bytes: PositiveInt = Field(MAX_BODY_BYTES, description="The largest request body without files")
    max_upload_bytes: PositiveInt | None = Field(
        None,
        description="The largest body with files; by default 32 MiB (512 for /v1/audio), or a changed max_body_bytes",
    )
    timeout_s: PositiveFloat = Field(600, description="How long a reply may stall, or a connection be idle")
    stuck_s: PositiveFloat = Field(300, description="A step or a call that takes this long counts as hung")
    drain_s: PositiveFloat = Field(30, description="After SIGTERM, how long running requests get to finish")
    log_level: Annotated[LogLevel, BeforeValidator(_in_lower_case)] = Field(
        "info", description="Requests are logged at info"
    )
    log_format: Literal["text", "json"] = Field("text", description="json writes one object a line")

    def __init__(self, **values: Any) -> None:
        refuse_unknown(values, Settings.model_fields)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise StartupError(_first_problem(error)) from None
        if self.fill > self.max_running + self.max_waiting:
            raise StartupError(
                "setting fill: it is more than max_running and max_waiting together, so can never be met"
            )
        for name in self.model_fields_set.intersection(KEY_SETTINGS):
            is_argument = name in values and not isinstance(values[name], str)  # Python's own way to say "none"
            if not getattr(self, name) and not is_argument:
                raise StartupError(f"setting {name}: {keys.EMPTY}")
        named = {name: each.key for name, each in self.named_keys.items()}
        if clash := keys.clash(self.api_keys, named, self.admin_key):
            raise StartupError(clash)

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """pydantic-settings' own readers pass over mistyped names, and read UTF-8 alone."""
        from_variables, from_file = read_sources(cls.model_fields)
        return (
            init_settings,
            InitSettingsSource(settings_cls, from_variables),
            InitSettingsSource(settings_cls, from_file),
        )


def _first_problem(error: ValidationError) -> str:
    """It shows a value only if that is one word, since a key that is out of place ends up in a longer one."""
    problem = error.errors()[0]
    setting, *_ = location = problem["loc"]
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "extra_forbidden" and setting == "named_keys":
        return f"setting named_keys: an entry has only {' and '.join(NamedKey.model_fields)}"
    if setting in KEY_SETTINGS:  # a key may stand where its name should
        field = f" (in its {location[-1]})" if location[-1] in NamedKey.model_fields else ""
        return f"setting {setting}: {reason}{field}"
    given = problem["input"]
    is_shown = problem["type"] != "extra_forbidden" and re.fullmatch(r"[\w./+-]*", str(given))
    return f"setting {'.'.join(map(str, location))}: {reason}" + (f" (it is {given!r})" if is_shown else "")
