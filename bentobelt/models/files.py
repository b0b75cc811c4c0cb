"""Finding a model's files, and telling what kind of model it is. Imports neither torch nor transformers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, HFValidationError, LocalEntryNotFoundError, RemoteEntryNotFoundError

from bentobelt.errors import StartupError, brief

Task: TypeAlias = Literal["generation", "embedding", "reranking", "classification", "seq2seq"]
CARRIED = "models"  # a project's own copies, each in a folder named as on the hub


@dataclass(frozen=True)
class Model:
    """`name` is what requests call it. `location` is what `from_pretrained` takes: a hub id or a folder."""

    name: str
    location: str
    task: Task

    def file(self, name: str) -> Path | None:
        """One of its files, fetched if need be, or None if it has no such file."""
        return fetch(self.location, name)


def find(model: str, task: Task | None = None, name: str | None = None) -> Model:
    folder = next((each for each in (Path(model).expanduser(), Path(CARRIED, model)) if each.is_dir()), None)
    if not folder and re.search(r"\.py$|\w:[A-Z]\w*$", model):
        raise StartupError(f"{model!r} is not a model: serve your own code with `bentoml serve MODULE:Service`")
    location = str(folder.resolve()) if folder else model
    config = read_json(location, "config.json")
    if not isinstance(config, dict):
        raise StartupError(f"{model!r} has no config.json, so it is not a transformers model")
    is_path = folder is not None and (Path(model).is_absolute() or model.startswith((".", "~")))
    return Model(name or (Path(location).name if is_path else model), location, task or _task(location, config))


def fetch(location: str, name: str) -> Path | None:
    """Files are asked for by name, since a mirror may not list them, and from the cache first."""
    if Path(location).is_dir():
        return Path(location, name) if Path(location, name).is_file() else None
    try:
        cached = huggingface_hub.try_to_load_from_cache(location, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(str(huggingface_hub.hf_hub_download(location, name)))
    except RemoteEntryNotFoundError:
        return None
    except GatedRepoError:
        raise StartupError(f"the model {location!r} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except HFValidationError:
        raise StartupError(f"the model {location!r} is not a folder, and not a valid hub id") from None
    except Exception as error:
        if isinstance(error, LocalEntryNotFoundError) and name != "config.json":
            return None  # offline: what is not cached is taken not to exist
        cause = brief(error.__cause__ or error)
        raise StartupError(f"the model {location!r} is not a folder, and the hub does not give it: {cause}") from None


def read_json(location: str, name: str) -> Any:
    file = fetch(location, name)
    try:
        return json.loads(file.read_bytes()) if file else None
    except ValueError as error:
        raise StartupError(f"{name} of {location!r} is not valid JSON: {error}") from None


def _task(location: str, config: dict[str, Any]) -> Task:
    architecture = next(iter(config.get("architectures") or []), "")
    if architecture.endswith("ForSequenceClassification"):
        return "reranking" if len(config.get("id2label") or [0, 1]) == 1 else "classification"
    if fetch(location, "modules.json"):
        return "embedding"
    if config.get("is_encoder_decoder"):
        return "seq2seq"
    if architecture.endswith(("Model", "ForMaskedLM")) and not architecture.endswith("LMHeadModel"):
        return "generation" if "AutoModelForCausalLM" in config.get("auto_map", {}) else "embedding"
    return "generation"
