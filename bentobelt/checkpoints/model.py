"""Finding a model by its name. Imports neither torch nor transformers."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.tasks import recognize
from bentobelt.errors import StartupError
from bentobelt.task import Task

CARRIED = "models"  # a project's own copies, each in a folder named as on the hub


@dataclass(frozen=True)
class Model:
    """`name` is what requests call it. `location` is a hub id or a folder.

    For a model with a `revision` it is the cache's folder for that commit, so that nothing loads another by mistake.
    """

    name: str
    location: str
    task: Task
    own_settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True, hash=False)  # its runner follows them
    _pinned: Checkpoint | None = field(default=None, kw_only=True, repr=False)

    @functools.cached_property
    def _checkpoint(self) -> Checkpoint:
        return self._pinned or Checkpoint(self.location)

    def file(self, name: str) -> Path | None:
        """One of its files, fetched if need be, or None if it has no such file."""
        return checkpoint_of(self).file(name)

    def pretrained(self, weights: bool = False) -> dict[str, Any]:
        """Fetch its tokenizer's files, and its weights if asked. Returns the arguments for `from_pretrained`."""
        return checkpoint_of(self).pretrained(weights)


def checkpoint_of(model: Model) -> Checkpoint:
    return model._checkpoint


def find(
    model: str, task: Task | None = None, name: str | None = None, revision: str | None = None, **own_settings: Any
) -> Model:
    folder = next((each for each in (Path(model).expanduser(), Path(CARRIED, model)) if each.is_dir()), None)
    if folder and revision:
        raise StartupError(f"setting revision: it is for a model on the hub, but {model!r} is the folder {folder}")
    checkpoint = Checkpoint(str(folder.resolve()) if folder else model, revision)
    try:
        config = checkpoint.read_json("config.json")
    except StartupError:
        if not folder and re.search(r"\.py$|\w:[A-Z]\w*$", model):
            raise StartupError(
                f"{model!r} is not a model: serve your own code with `bentoml serve MODULE:Service`"
            ) from None
        raise
    if not isinstance(config, dict):
        raise StartupError(f"{model!r} has no config.json, so it is not a transformers model")
    is_path = folder is not None and (Path(model).is_absolute() or model.startswith((".", "~")))
    return Model(
        name or (Path(checkpoint.location).name if is_path else model),
        str(checkpoint.folder) if revision else checkpoint.location,
        task or recognize(checkpoint, config),
        own_settings=own_settings,
        _pinned=Checkpoint(model, checkpoint.commit) if revision else None,
    )
