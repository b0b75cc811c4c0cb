"""Finding a model by its name. Imports neither torch nor transformers."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from bentobelt.checkpoints import encoder_decoders
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.gguf import names
from bentobelt.checkpoints.gguf.choosing import refuse_unchosen
from bentobelt.checkpoints.tasks import recognize
from bentobelt.errors import StartupError
from bentobelt.task import Task

PROJECT_MODELS = "models"  # a project's own copies, each named as on the hub
ADAPTER_CONFIG = "adapter_config.json"
HALF_DTYPES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Model:
    """`name` is what requests call it. `location` is a hub id, a folder or a GGUF file.

    For a model with a `revision` it is in the cache, at that commit, so that nothing loads another by mistake.
    """

    name: str
    location: str
    task: Task
    own_settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True, hash=False)  # its runner follows them
    _pinned: Checkpoint | None = field(default=None, kw_only=True, repr=False)
    _given: str | None = field(default=None, kw_only=True, repr=False, compare=False)  # its path, with any links

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return self._pinned or Checkpoint(self.location)

    @property
    def is_tuned_encoder_decoder(self) -> bool:
        """Whether `TextToTextModel` or `SpeechModel` can run it."""
        config = checkpoint_of(self).read_json("config.json") or {}
        return encoder_decoders.has_family(config) and not config.keys() & {"quantization_config", "auto_map"}

    def file(self, name: str) -> Path | None:
        """One of its files, fetched if need be, or None if it has no such file."""
        return checkpoint_of(self).file(name)

    def pretrained(self, weights: bool = False) -> dict[str, Any]:
        """Fetch its tokenizer's files, and its weights if asked. Returns the arguments for `from_pretrained`."""
        return checkpoint_of(self).pretrained(weights)

    def load(self, auto_class: Any, **arguments: Any) -> Any:
        """As `auto_class.from_pretrained`. The result holds its own weights, so the files may then be overwritten."""
        return checkpoint_of(self).load(auto_class, **arguments)

    def _afresh(self, follows_links: bool = False) -> Self:
        if not (follows_links and self._given):
            return replace(self)
        location = on_disk(self._given)
        if location is None:
            raise StartupError(f"cannot serve {self.name!r}: {self._given!r} is no longer there")
        return replace(self, location=location)

    def _source(self, with_digest: bool) -> dict[str, str | None]:
        return checkpoint_of(self).source(with_digest)

    def _watch(self) -> Callable[[], None]:
        return checkpoint_of(self).watch()

    def _expected_bytes(self, device_type: str) -> int:
        """Once it is loaded, which on a CPU is in float32. 0 if that cannot be told."""
        checkpoint = checkpoint_of(self)
        config = checkpoint.read_json("config.json") or {}
        is_widened = device_type == "cpu" and (config.get("dtype") or config.get("torch_dtype")) in HALF_DTYPES
        return (checkpoint.stored_bytes() or 0) * (2 if is_widened else 1)

    def _fetch_weights(self) -> None:
        checkpoint_of(self).fetch_weights()


def checkpoint_of(model: Model) -> Checkpoint:
    return model._checkpoint


def as_given(model: Model) -> str:
    """A location from which `find` gives it again, in any directory. A link in it may then lead to a later version."""
    return model._given or checkpoint_of(model).location


def find(
    model: str, task: Task | None = None, name: str | None = None, revision: str | None = None, **own_settings: Any
) -> Model:
    local = on_disk(model)
    if local and revision:
        raise StartupError(f"setting revision: it is for a model on the hub, but {model!r} is {local}")
    checkpoint = Checkpoint(local or model, revision)
    config = _read_config(model, checkpoint)
    is_path = local is not None and (Path(model).is_absolute() or model.startswith((".", "~")))
    return Model(
        name or (Path(checkpoint.location).name if is_path else model),
        str(checkpoint.path) if revision else checkpoint.location,
        task or recognize(checkpoint, config),
        own_settings=own_settings,
        _pinned=Checkpoint(model, checkpoint.commit) if revision else None,
        _given=absolute(model) if local else None,
    )


def absolute(model: str) -> str:
    """A path that is good from any directory, and keeps its links. What is not on disk stays as it is."""
    return next((str(path.absolute()) for path in _places(model) if _resolved(path)), model)


def on_disk(model: str) -> str | None:
    """Its location, which is then good from any directory, and stays the same if a link is pointed elsewhere."""
    return next(filter(None, map(_resolved, _places(model))), None)


def _places(model: str) -> list[Path]:
    return [Path(model).expanduser(), Path(PROJECT_MODELS, model)]


def _resolved(path: Path) -> str | None:
    if path.is_dir():
        return str(path.resolve())
    if path.is_file() and path.suffix != ".py":
        return str(path.parent.resolve() / path.name)  # a link's own name tells of a split model's other files
    folder, _, choice = str(path).rpartition(":")
    if folder and choice and Path(folder).is_dir():
        return f"{Path(folder).resolve()}:{choice}"
    return None


def _read_config(model: str, checkpoint: Checkpoint) -> dict[str, Any]:
    try:
        config = checkpoint.read_json("config.json")
    except StartupError:
        is_gguf = names.parse(checkpoint.location) is not None and not model.endswith(".py")
        if is_gguf:
            raise
        if not Path(checkpoint.location).is_dir() and re.search(r"\.py$|\w:[A-Z]\w*$", model):
            raise StartupError(
                f"{model!r} is not a model: serve your own code with `bentoml serve MODULE:Service`"
            ) from None
        refuse_unchosen(checkpoint.location, checkpoint.revision)
        raise
    if not isinstance(config, dict):
        refuse_unchosen(checkpoint.location, checkpoint.revision)
        if Path(checkpoint.location, ADAPTER_CONFIG).is_file():
            raise StartupError(
                f"{model!r} is an adapter: serve its base model with it in `adapters`, or add it with --adapter-of"
            )
        raise StartupError(f"{model!r} has no config.json, so it is not a transformers model")
    return config
