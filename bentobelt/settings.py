"""Settings, read from arguments or flags, then BENTOBELT_* variables, then .env, then a YAML file."""

import difflib
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from dotenv.parser import Binding, parse_stream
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
from bentobelt.task import Task
from bentobelt.textfiles import is_text, open_text

PREFIX = "BENTOBELT_"
DEFAULT_FILE = "bentobelt.yaml"
BLANKS = ("", "null", "~")  # in YAML that is read as text
NOT_SETTINGS = ("config", "cpu_variant")  # variables that are read elsewhere
SECRETS = ("api_keys", "named_keys", "admin_key")
RESERVED_KEY_NAMES = r"key\d+|admin|service"

Dtype = Literal["auto", "bfloat16", "float16", "float32", "int16", "int8", "int4"]
CacheDtype = Literal["auto", "int8"]
Revision = Annotated[str, Field(pattern=r"^\w[\w./+-]*$")]
Slots = Annotated[int, Field(ge=1, le=4096)]
CacheTokens = Annotated[int, Field(ge=32)]
Context = Annotated[int, Field(ge=8)]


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


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _as_names(value: Any) -> Any:
    mapping = _as_mapping(value)
    is_plain = isinstance(value, str) and not value.lstrip().startswith("{")
    if is_plain and (len(mapping) < len(_as_list(value)) or not all(mapping.values())):
        raise ValueError("give each as NAME=VALUE, and no name twice")
    return mapping


Key = Annotated[str, Field(pattern=r"^[!-~]+$")]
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
        return _without_blanks(entry) if isinstance(entry, dict) else {"key": entry}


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
    max_context: Context | None = None
    chat_template: str | None = None
    draft_model: str | None = None
    adapters: Adapters | None = None
    on_demand: bool | None = None
    unload_after_s: PositiveFloat | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_blanks(cls, entry: Any) -> Any:
        if isinstance(entry, str):
            return {"model": entry}
        if isinstance(entry, dict):
            return _without_blanks(entry)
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
    task: Task | None = Field(None, description="What the model is for; by default told from its files")
    name: str | None = Field(None, description="What requests call the model; by default its hub id or folder name")
    revision: Revision | None = Field(None, description="A branch, tag or commit on the hub; by default main")
    extra_models: Annotated[list[ExtraModel], BeforeValidator(_as_list)] = Field(
        [], description="More models to serve beside it"
    )
    trust_remote_code: bool = Field(False, description="Run the code that a model brings")
    dtype: Dtype = Field("auto", description="Of a text model's weights; int8 and int4 round them at load")
    kv_cache_dtype: CacheDtype = Field("auto", description="int8 halves the KV cache")
    chat_template: str | None = Field(
        None, description="A Jinja file, or a template's text, to use in place of its own"
    )
    special_tokens_in_messages: bool = Field(
        False, description="Read a control token that a message spells as that token, and not as text"
    )
    adapters: Adapters = Field({}, description="LoRA adapters of the model, each as NAME=FOLDER or NAME=HUB_ID")
    on_demand: bool = Field(False, description="Load a model at its first request, and unload it for others")
    unload_after_s: PositiveFloat = Field(300, description="A model that is on demand is unloaded when this long idle")
    max_memory: Annotated[ByteSize, Field(ge=10**6)] | None = Field(
        None, description="For all the models on one device, such as 6GB; by default what is free at the start"
    )

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="By default the GPUs, if there are any")
    replicas: PositiveInt | None = Field(None, description="Copies of each model; by default one for each GPU")
    balance: Literal["round_robin", "least_loaded"] | None = Field(
        None, description="How a replica is picked; by default least_loaded"
    )
    threads: PositiveInt | None = Field(
        None, description="CPU threads in all; by default the cores, within a container's quota"
    )
    concurrency: Annotated[dict[str, PositiveInt], BeforeValidator(_as_mapping)] = Field(
        {}, description="By method, as stream=8 or MyModel.stream=8"
    )
    max_waiting: PositiveInt = Field(2048, description="Calls that may wait for one method of one replica")

    max_running: Slots = Field(64, description="Sequences generated at once")
    kv_cache_tokens: CacheTokens | None = Field(None, description="By default sized from free memory")
    max_context: Context | None = Field(None, description="Tokens of prompt and output; by default the model's limit")
    step_tokens: int | None = Field(
        None, ge=1, le=65536, description="The most tokens in a step; by default 512, or 8192 on a GPU"
    )
    target_gap_ms: PositiveFloat = Field(
        150, description="The gap between a stream's tokens that prompts are cut to keep"
    )
    min_tokens_per_s: float = Field(0, ge=0, description="Admit no more streams than keep this speed each")
    speculation: Literal["auto", "off"] = Field("auto", description="Check several guessed tokens a step, if that pays")
    draft_model: str | None = Field(None, description="A small model with the same tokenizer, to guess tokens")
    fill: int = Field(0, ge=0, description="Hold generation requests until this many wait")
    flush_after_s: PositiveFloat = Field(1, description="Or until none has arrived for this long")

    api_keys: Annotated[list[Key], BeforeValidator(_as_list)] = Field(
        [], repr=False, description="If any are set, requests must bear one"
    )
    named_keys: Annotated[dict[KeyName, NamedKey], BeforeValidator(_as_names)] = Field(
        {}, repr=False, description="More keys, each as NAME=KEY, which are counted by name and can have a limit"
    )
    admin_key: Key | None = Field(None, repr=False, description="Lets models be added, replaced and removed")
    cors_origins: Annotated[list[str], BeforeValidator(_as_list)] = Field(
        [], description="Origins whose pages may call the service"
    )
    max_body_bytes: PositiveInt = Field(16 * 2**20, description="The largest request body")
    timeout_s: PositiveFloat = Field(600, description="The longest that a request may go without sending anything")
    stuck_s: PositiveFloat = Field(300, description="A model thread that is busy with one thing for this long is stuck")
    drain_s: PositiveFloat = Field(30, description="After SIGTERM, how long running requests get to finish")

    def __init__(self, **values: Any) -> None:
        _refuse_unknown(values)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise StartupError(_first_problem(error)) from None
        if self.fill > self.max_running + self.max_waiting:
            raise StartupError(
                "setting fill: it is more than max_running and max_waiting together, so can never be met"
            )
        _check_keys(self)

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """pydantic-settings' own readers pass over mistyped names, and read UTF-8 alone."""
        variables = _variables(_dotenv(Path(".env")), where=" in .env") | _variables(os.environ)
        from_variables = {name: value for name, value in variables.items() if name not in NOT_SETTINGS}
        file = _yaml_file(variables)
        from_file = _yaml(file) if file else {}
        return (
            init_settings,
            InitSettingsSource(settings_cls, from_variables),
            InitSettingsSource(settings_cls, from_file),
        )


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    name = ".".join(str(part) for part in problem["loc"])
    message = f"setting {name}: {problem['msg']}"
    if problem["type"] == "extra_forbidden" and problem["loc"][0] == "named_keys":
        return f"setting named_keys: an entry has only {' and '.join(NamedKey.model_fields)}"
    if problem["loc"][0] in SECRETS:  # a key may stand where its name should
        return f"setting {problem['loc'][0]}: {problem['msg']}" + _field_of(problem["loc"])
    return f"{message} (it is {problem['input']!r})"


def _field_of(location: tuple[int | str, ...]) -> str:
    return f" (in its {location[-1]})" if location[-1] in NamedKey.model_fields else ""


def _check_keys(settings: Settings) -> None:
    """A key has one name, and a name one key, or callers would share a limit and a prefix cache."""
    for name in settings.named_keys:
        if re.fullmatch(RESERVED_KEY_NAMES, name):
            raise StartupError(f"setting named_keys: the name {name!r} is kept for bentobelt's own use")
    keys = [*set(settings.api_keys), *(each.key for each in settings.named_keys.values())]
    if len(set(keys)) < len(keys):
        raise StartupError("setting named_keys: a key stands under two names, or in api_keys too")
    if settings.admin_key in keys:
        raise StartupError("setting admin_key: it must differ from every other key")


def _without_blanks(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value not in BLANKS}


def _refuse_unknown(names: Iterable[Any], where: str = "", as_variables: bool = False) -> None:
    for name in names:
        if name in Settings.model_fields:
            continue
        given = str(name)
        [meant] = difflib.get_close_matches(given.lower(), Settings.model_fields, n=1, cutoff=0)
        if as_variables:
            given = PREFIX + given.upper()
            meant = PREFIX + meant.upper()
        raise StartupError(f"unknown setting {given!r}{where}: did you mean {meant}?")


def _variables(environment: Mapping[str, str], where: str = "") -> dict[str, str]:
    """An empty variable counts as unset. Those that Kubernetes makes for a service named bentobelt are passed over."""
    ours = {}
    for variable, value in environment.items():
        if variable.upper().startswith(PREFIX):
            ours[variable[len(PREFIX) :].lower()] = value
    if "service_host" in ours:
        ours = {name: value for name, value in ours.items() if not name.startswith(("service_", "port"))}
    _refuse_unknown([name for name in ours if name not in NOT_SETTINGS], where, as_variables=True)
    return {name: value for name, value in ours.items() if value.strip()}


def _yaml_file(variables: Mapping[str, str]) -> Path | None:
    if "config" in variables:
        return Path(variables["config"])
    default = Path(DEFAULT_FILE)
    misnamed = default.with_suffix(".yml")
    if misnamed.exists():
        raise StartupError(f"{misnamed} would not be read: name it {DEFAULT_FILE}")
    return default if default.exists() else None


def _read(path: Path) -> str:
    try:
        with open_text(path) as file:
            return file.read()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def _dotenv(path: Path) -> dict[str, str]:
    """Only our own lines. Those of other programs may be in any form."""
    if not path.is_file():
        return {}
    found = {}
    for line in parse_stream(io.StringIO(_read(path))):
        if not _is_meant_for_us(line):
            continue
        name = line.key or ""
        if not name.upper().startswith(PREFIX) or line.value is None or not is_text(line.value):
            raise StartupError(f"line {line.original.line} of .env is not NAME=value in UTF-8 or UTF-16")
        found[name] = line.value
    return found


def _is_meant_for_us(line: Binding) -> bool:
    if line.key:
        return PREFIX in line.key.upper()
    return line.error and PREFIX in line.original.string.upper()  # with no error, it is a comment


def _yaml(path: Path) -> dict[str, Any]:
    """Every value is read as text, and typed by its setting: a key such as 0123 or `no` stays as it is written."""
    text = _read(path)
    try:
        tree = yaml.compose(text, yaml.BaseLoader)  # in which a name that is given twice still shows
        values = yaml.load(text, yaml.BaseLoader) or {}
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML in UTF-8 or UTF-16: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise StartupError(f"{path} must hold lines of the form 'name: value'")
    if tree is None or not values:
        return {}
    _refuse_repeats(tree, path)
    _refuse_unknown(values, where=f" in {path}")
    return _without_blanks(values)


def _refuse_repeats(node: yaml.Node, path: Path, depth: int = 4) -> None:
    """To a depth, since an alias can make a node its own child."""
    if not depth or isinstance(node, yaml.ScalarNode):
        return
    children = node.value
    if isinstance(node, yaml.MappingNode):
        names = [name.value for name, _ in node.value]
        children = [value for _, value in node.value]
        for name in names:
            if names.count(name) > 1:
                raise StartupError(f"{path} sets {name} twice")
    for child in children:
        _refuse_repeats(child, path, depth - 1)
