"""A model's files, in a folder or at one commit on the hub. Imports transformers only for a quantized model."""

import functools
import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

from bentobelt.errors import StartupError, brief

logger = logging.getLogger(__name__)

# transformers does without any of these that it fails to fetch, whatever the reason. So we fetch them first.
OPTIONAL_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
VOCABULARY_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
QUANTIZATION_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")  # ModelOpt, GPTQ, AWQ
PROBE_SECONDS = 5  # for a hub to show that it is there
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class Checkpoint:
    """Files are asked for by name, since a mirror may not list them, and from the cache first."""

    location: str  # a folder or a hub id
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        return Path(self.location).is_dir()

    @functools.cached_property
    def folder(self) -> Path:
        """On the hub, the cache's folder for the commit. It holds only what has been fetched."""
        if self.is_folder:
            return Path(self.location)
        wanted = self.location + (f" at {self.revision}" if self.revision else "")
        try:
            cached = huggingface_hub.try_to_load_from_cache(self.location, "config.json", revision=self.revision)
            config = cached if isinstance(cached, str) else self._download("config.json", self.revision)
        except errors.HFValidationError:
            raise StartupError(f"the model {self.location!r} is not a folder, and not a valid hub id") from None
        except errors.RemoteEntryNotFoundError:
            raise StartupError(f"{wanted!r} has no config.json, so it is not a transformers model") from None
        except errors.GatedRepoError:
            raise StartupError(
                f"the model {wanted!r} is gated: accept its terms on the hub, and set HF_TOKEN"
            ) from None
        except Exception as error:
            cause = brief(error.__cause__ or error)
            raise StartupError(f"the model {wanted!r} is not a folder, and the hub does not give it: {cause}") from None
        return Path(config).parent

    @property
    def commit(self) -> str | None:
        return None if self.is_folder else self.folder.name

    def file(self, name: str) -> Path | None:
        """None only if the model has no such file. Any other failure raises StartupError."""
        path = self.folder / name
        if path.is_file():
            return path
        if self.is_folder or self._absence(name).is_file():
            return None
        if self._starts_offline:
            _warn_of_offline_start(self.location)
            return None
        try:
            return Path(self._download(name, self.commit))
        except Exception as error:
            if not _is_absent(error):
                cause = brief(error.__cause__ or error)
                raise StartupError(f"cannot fetch {name} of {self.location!r} from the hub: {cause}") from None
        with suppress(OSError):  # a mirror's 404 is bare, so the hub's library has not noted it
            self._absence(name).parent.mkdir(parents=True, exist_ok=True)
            self._absence(name).touch()
        return None

    def read_json(self, name: str) -> Any:
        file = self.file(name)
        try:
            return json.loads(file.read_bytes()) if file else None
        except ValueError as error:
            raise StartupError(f"{name} of {self.location!r} is not valid JSON: {error}") from None

    def pretrained(self, weights: bool = False) -> dict[str, Any]:
        """Arguments for `from_pretrained`, once the small files, and the weights if asked for, are here."""
        for name in OPTIONAL_FILES:
            self.file(name)
        if not self.file("tokenizer.json"):
            for name in VOCABULARY_FILES:
                self.file(name)
        if weights:
            self.weight_files()
        arguments: dict[str, Any] = {"pretrained_model_name_or_path": self.location}
        if not self.is_folder:
            arguments |= {"revision": self.commit, "local_files_only": self._starts_offline}
        return arguments

    def check_quantization(self) -> bool:
        """Whether it is quantized in a way that transformers can load here. Any other way raises StartupError."""
        config = self.read_json("config.json") or {}
        described = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        if not described:
            mark = "config.json" if config.get("quantization") else self._first_present(QUANTIZATION_FILES)
            if mark:
                raise self._refusal(f"its {mark} says that it is quantized, in a format that is not supported")
            return False
        from transformers.quantizers.auto import AutoHfQuantizer

        try:
            quantizer = AutoHfQuantizer.from_config(described, pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
        except Exception as error:
            method = described.get("quant_method") or "a method that it does not name"
            raise self._refusal(f"it is quantized with {method}, which cannot be loaded here: {brief(error)}") from None
        return True

    def weight_files(self) -> list[Path]:
        """Those that transformers would take, or none. They are fetched last, so they show that all else has been."""
        is_quantized = self.check_quantization()
        first = self._first_present(WEIGHT_FILES)
        if first is None:
            return []
        names = [first]
        if first.endswith(".index.json"):
            names = sorted(set(self.read_json(first).get("weight_map", {}).values()))
        found = []
        for name in names:
            file = self.file(name)
            if file is None:
                raise self._refusal(f"its file {name} is missing")
            if file.suffix == ".safetensors" and not is_quantized:
                self._check_weights_are_floats(file)
            found.append(file)
        if self.commit:
            _log_commit(self.location, self.commit)
        return found

    @functools.cached_property
    def _starts_offline(self) -> bool:
        """It was fetched before, and the hub cannot be reached. A hub that answers with an error is not offline."""
        if not any((self.folder / name).is_file() for name in WEIGHT_FILES):
            return False
        try:
            huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(self.location, "config.json", revision=self.commit), timeout=PROBE_SECONDS
            )
        except Exception as error:
            return not isinstance(error, errors.HfHubHTTPError)
        return False

    def _first_present(self, names: tuple[str, ...]) -> str | None:
        return next((name for name in names if self.file(name)), None)

    def _download(self, name: str, revision: str | None) -> str:
        return str(huggingface_hub.hf_hub_download(self.location, name, revision=revision))

    def _absence(self, name: str) -> Path:
        """Where the hub's cache notes that this commit has no such file."""
        return self.folder.parents[1] / ".no_exist" / self.folder.name / name

    def _check_weights_are_floats(self, file: Path) -> None:
        """Narrower numbers would be read without their scales."""
        try:
            with safe_open(file, "numpy") as stored:
                types = {name: stored.get_slice(name).get_dtype() for name in stored.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise self._refusal(f"its file {file.name} is damaged: {brief(error)}") from None
        for name, stored_type in types.items():
            if name.endswith("weight") and stored_type not in FLOAT_TYPES:
                raise self._refusal(f"it is quantized ({name} is {stored_type}), but its config.json does not say how")

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot serve {self.location!r}: {reason}")


def _is_absent(error: Exception) -> bool:
    """Only a 404 says so. A mirror's has no error code, and comes as the cause of a LocalEntryNotFoundError."""
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return True
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404


@functools.cache
def _warn_of_offline_start(location: str) -> None:
    logger.warning("The hub cannot be reached, so files of %s that are not cached are taken not to exist", location)


@functools.cache
def _log_commit(location: str, commit: str) -> None:
    logger.info("%s is loaded from commit %s", location, commit)
