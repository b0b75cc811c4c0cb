"""A LoRA adapter as PEFT saves it. Imports torch only to read its weights."""

import hashlib
import math
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bentobelt.checkpoints import digests
from bentobelt.checkpoints.model import ADAPTER_CONFIG, on_disk
from bentobelt.checkpoints.repository import Folder, Repository, locate, read_json
from bentobelt.errors import StartupError, brief
from bentobelt.lowrank import MAX_RANK, AdapterWeights, Update

if TYPE_CHECKING:
    from torch import Tensor

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(?P<module>.+)\.lora_(?P<half>[AB])(?:\.default)?\.weight")
MAX_ENTRY = 60_000  # which float16 can hold

HONOURED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path"}
# These tell how it was trained, or which modules it has, as its tensors do too. Any other field must be off.
HINTS = {
    *("auto_mapping", "ensure_weight_tying", "eva_config", "exclude_modules", "fan_in_fan_out", "inference_mode"),
    *("layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core", "peft_version", "qalora_group_size"),
    *("revision", "runtime_config", "target_modules", "task_type"),
}
# The other ways to start, such as PiSSA, also change the base model's weights.
HARMLESS_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
# Words by which a copy of a model differs from it in name only.
COPY_WORDS = re.compile(
    r"\b(gguf|awq|gptq|bnb|unsloth|meta|hf|dynamic|quantized|\d+bits?|int\d+|b?fp?(8|16|32)|w\d+a\d+"
    r"|i?q\d( (k|\d|nl|xs))?( (s|m|l|xl))?|\d{5} of \d{5})\b"
)


@dataclass(frozen=True)
class AdapterFiles:
    """What cannot be fetched or served raises StartupError."""

    name: str
    repository: Repository
    config: dict[str, Any]
    location: str

    @classmethod
    def find(cls, name: str, location: str) -> "AdapterFiles":
        """`location` is a folder, a hub id, or a hub id with @REVISION."""
        repository: Repository | None
        if folder := on_disk(location):
            repository = Folder(Path(folder)) if Path(folder).is_dir() else None
        else:
            hub_id, _, revision = location.partition("@")
            repository = locate(hub_id, revision or None, ADAPTER_CONFIG, WEIGHT_FILES)
        config = read_json(repository.file(ADAPTER_CONFIG), location) if repository else None
        if repository is None or not isinstance(config, dict):
            raise StartupError(f"cannot serve the adapter {name!r}: {location!r} is no folder with an {ADAPTER_CONFIG}")
        files = cls(name, repository, config, folder or location)
        files._check_config()
        return files

    def check_base(self, location: str, *other_names: str) -> None:
        """Of the model that it is to adapt. One of the same shape could not be told from it but by these."""
        base = str(self.config.get("base_model_name_or_path") or "")
        if base and _essence(base) not in map(_essence, (location, *other_names)):
            raise self._refusal(
                f"it was made for {base!r}, and not for {location!r}. Serve that model without it or, "
                f"if the two have the same weights, clear base_model_name_or_path in its {ADAPTER_CONFIG}"
            )

    def stored_bytes(self) -> int:
        return next(filter(None, map(self.repository.size, WEIGHT_FILES)), 0)

    def source(self) -> dict[str, str | None]:
        """As `Checkpoint.source`."""
        commit = self.repository.commit
        return {
            "location": self.location,
            "commit": commit,
            "digest": None if commit else digests.digest([self._file()]),
        }

    def copy_to(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        for file in filter(None, (self.repository.file(ADAPTER_CONFIG), self._file())):
            shutil.copyfile(file, folder / file.name)

    def read(self) -> AdapterWeights:
        halves: dict[str, dict[str, Tensor]] = {}
        for name, tensor in self._tensors().items():
            match = TENSOR_NAME.fullmatch(name)
            if match is None:
                raise self._refusal(f"its tensor {name} is no lora_A or lora_B of a linear layer, so would go unused")
            halves.setdefault(match["module"], {})[match["half"]] = tensor
        if not halves:
            raise self._refusal("it has no tensors")
        updates = {module: self._update(module, halves[module]) for module in sorted(halves)}
        digest = hashlib.sha256()
        for module, update in updates.items():
            for part in (f"{module} {update.a.shape} {update.b.shape}".encode(), update.a.data, update.b.data):
                digest.update(part)
        return AdapterWeights(updates, digest.digest())

    def _check_config(self) -> None:
        if self.config.get("peft_type") != "LORA":
            raise self._refusal(f"its peft_type is {self.config.get('peft_type')}, and only LORA is supported")
        for field, value in self.config.items():
            is_known = field in HONOURED or field in HINTS or value in HARMLESS_VALUES.get(field, ())
            if value and not is_known:
                raise self._refusal(f"its {ADAPTER_CONFIG} sets {field} to {value!r:.80}, which is not supported")

    def _file(self) -> Path:
        file = next(filter(None, map(self.repository.file, WEIGHT_FILES)), None)
        if file is None:
            raise self._refusal(f"it has no {WEIGHT_FILES[0]}")
        return file

    def _tensors(self) -> dict[str, "Tensor"]:
        import safetensors.torch
        import torch

        file = self._file()
        try:
            if file.suffix == ".bin":
                return dict(torch.load(file, "cpu", weights_only=True))
            return safetensors.torch.load(file.read_bytes())  # not mapped, since the next version may overwrite it
        except Exception as error:
            raise self._refusal(f"its file {file.name} is damaged: {brief(error)}") from None

    def _update(self, module: str, halves: dict[str, "Tensor"]) -> Update:
        if len(halves) < 2 or any(half.ndim != 2 or not half.is_floating_point() for half in halves.values()):
            raise self._refusal(f"its {module} needs a lora_A and a lora_B that are matrices of floats")
        rank = self._for_module(module, "r", "rank_pattern")
        if rank > MAX_RANK:
            raise self._refusal(f"its {module} has rank {rank}, and the most is {MAX_RANK}")
        if not 0 < rank == len(halves["A"]) == halves["B"].shape[1]:
            raise self._refusal(f"the tensors of its {module} are not of rank {rank}, as its {ADAPTER_CONFIG} says")
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        a = halves["A"].detach().float().contiguous()
        b = halves["B"].detach().float().contiguous() * scale
        if not all((half.abs() < MAX_ENTRY).all() for half in (a, b)):
            raise self._refusal(f"its {module} holds NaN, or numbers over {MAX_ENTRY}")
        return Update(a.numpy(), b.numpy())

    def _for_module(self, module: str, field: str, pattern_field: str) -> float:
        """As in PEFT, the first pattern that matches the end of the module's name counts."""
        value = self.config.get(field)
        try:
            patterns = dict(self.config.get(pattern_field) or {})
            value = next((own for key, own in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), value)
        except (re.error, TypeError, ValueError) as error:
            raise self._refusal(f"its {pattern_field} cannot be read: {brief(error)}") from None
        if not isinstance(value, int | float):
            raise self._refusal(f"its {field} is {value!r:.80} for {module}, and not a number")
        return value

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"cannot serve the adapter {self.name!r}: {reason}")


def _essence(name: str) -> str:
    """Of a hub id or a path: what is left without its owner, its folders, its spelling and its quantization."""
    in_cache = re.search(r"models--[^/]*--([^/]+)", name)
    last = in_cache[1] if in_cache else re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    words = " ".join(re.findall(r"[^\W_]+", last.lower()))
    return COPY_WORDS.sub("", words).replace(" ", "")
