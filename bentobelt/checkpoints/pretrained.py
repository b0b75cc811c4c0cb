"""A model as transformers saves it. Imports transformers only for a quantization that we do not read."""

import functools
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from bentobelt.checkpoints.repository import Repository, Snapshot, locate, read_json
from bentobelt.checkpoints.safetensors.schemes import Scheme, read_scheme
from bentobelt.checkpoints.vision import VisionFiles
from bentobelt.checkpoints.weights import Quantization, Weights
from bentobelt.errors import StartupError, brief

# transformers does without any of these that it fails to fetch, whatever the reason. So we fetch them first.
OPTIONAL_FILES = (
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "normalizer.json")  # for images and sound
PROCESSOR_TEMPLATE = "chat_template.json"  # where older models that see images have the template that knows of those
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
FLOAT_TYPES = ("F16", "BF16", "F32", "F64")


@dataclass(frozen=True)
class PretrainedFiles:
    """`Checkpoint` says what each method promises."""

    location: str  # a folder or a hub id
    revision: str | None

    @functools.cached_property
    def repository(self) -> Repository:
        repository = locate(self.location, self.revision, "config.json", WEIGHT_FILES)
        if repository is None:
            wanted = self.location + (f" at {self.revision}" if self.revision else "")
            raise StartupError(f"{wanted!r} has no config.json, so it is not a transformers model")
        return repository

    @property
    def path(self) -> Path:
        return self.repository.folder

    def file(self, name: str) -> Path | None:
        return self.repository.file(name)

    def small_files(self) -> list[Path]:
        names = ["config.json", *OPTIONAL_FILES]
        if not self.file("tokenizer.json"):
            names += VOCABULARY_FILES
        if self._read_json("config.json").get("vision_config"):
            names.append(PROCESSOR_TEMPLATE)
        files = [file for name in names if (file := self.file(name))]
        return files + list(self.path.glob("additional_chat_templates/*.jinja"))

    def pretrained(self, weights: bool) -> dict[str, Any]:
        self.small_files()
        if not self.file("tokenizer.json") or "num_mel_bins" in self._read_json("config.json"):
            for name in PROCESSOR_FILES:
                self.file(name)
        if weights:
            self._check_transformers_can_load()
            self.weight_files()
        arguments: dict[str, Any] = {"pretrained_model_name_or_path": self.location}
        if weights:  # a mapped file that is overwritten changes the model, and one that is cut short kills the process
            arguments["disable_mmap"] = True
        if isinstance(self.repository, Snapshot):
            arguments |= {"revision": self.repository.commit, "local_files_only": self.repository.starts_offline}
        return arguments

    def vision(self) -> VisionFiles | None:
        config = self._read_json("config.json")
        if not config.get("vision_config"):
            return None
        joined = (self._read_json("processor_config.json") or {}).get("image_processor")
        return VisionFiles(config, joined or self._read_json("preprocessor_config.json") or {}, self.open_weights)

    def quantization(self) -> Quantization | None:
        scheme = self._scheme()
        if scheme is None:
            return None
        return Quantization(scheme.label, scheme.has_fp8, scheme.needs_column_groups, *scheme.stored_and_held_bits())

    def held_bits(self) -> None:
        """Only its files show which weights are quantized."""

    def check_quantization(self) -> bool:
        return self._scheme() is not None or self._check_transformers_can_load()

    def weight_files(self) -> list[Path]:
        is_quantized = self.check_quantization()
        files = self.fetch_weights()
        for file in files:
            if file.suffix == ".safetensors" and not is_quantized:
                self._check_weights_are_floats(file)
        return files

    def open_weights(self) -> AbstractContextManager[Weights]:
        from bentobelt.checkpoints.safetensors.reader import open_weights  # it imports torch

        scheme = self._scheme()
        files = [file for file in self.weight_files() if file.suffix == ".safetensors"]
        if not files or (scheme is None and self.check_quantization()):
            return nullcontext({})
        return open_weights(files, scheme)

    def copy_to(self, path: Path) -> None:
        shutil.copytree(self.path, path, ignore=shutil.ignore_patterns("__pycache__", ".*"))

    def fetch_weights(self) -> list[Path]:
        found = []
        for name in self._weight_names(self.file):
            file = self.file(name)
            if file is None:
                raise self._refusal(f"its file {name} is missing")
            found.append(file)
        if found and isinstance(self.repository, Snapshot):
            self.repository.log_commit()
        return found

    def descriptions(self) -> list[Path]:
        files = [self.repository.folder / name for name in ("config.json", *QUANTIZATION_FILES)]
        return [file for file in files if file.is_file()]

    def stored_bytes(self) -> int | None:
        sizes = [self.repository.size(name) or 0 for name in self._weight_names(self.repository.size)]
        return sum(sizes) if sizes and all(sizes) else None

    def _read_json(self, name: str) -> Any:
        return read_json(self.file(name), self.location)

    def _scheme(self) -> Scheme | None:
        try:
            return read_scheme(self._read_json)
        except ValueError as error:
            raise self._refusal(brief(error)) from None

    def _check_transformers_can_load(self) -> bool:
        """Returns whether it is quantized."""
        config = self._read_json("config.json") or {}
        described = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
        if not described:
            mark = "config.json" if config.get("quantization") else next(filter(self.file, QUANTIZATION_FILES), None)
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

    def _weight_names(self, is_present: Callable[[str], object]) -> list[str]:
        first = next(filter(is_present, WEIGHT_FILES), None)
        if first is None:
            return []
        if first.endswith(".index.json"):
            return sorted(set(self._read_json(first).get("weight_map", {}).values()))
        return [first]

    def _check_weights_are_floats(self, file: Path) -> None:
        """Quantized weights would be read without their scales."""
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
