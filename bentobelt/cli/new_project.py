"""Writing the template out as a project, with the models that it is to serve."""

import shutil
from pathlib import Path
from typing import Any

import yaml

from bentobelt.checkpoints.adapters import AdapterFiles
from bentobelt.checkpoints.model import PROJECT_MODELS, Model, checkpoint_of, find
from bentobelt.cli.project import TEMPLATE, export, template_runners
from bentobelt.errors import StartupError
from bentobelt.generation.template_files import is_template
from bentobelt.settings import ExtraModel, Settings
from bentobelt.settings.sources import DEFAULT_FILE

Entry = dict[str, Any]  # the settings of one model


def init(folder: Path, model: str | None, revision: str | None, carry: bool) -> None:
    """With no `model`, it has all those of the settings."""
    if folder.exists() and any(folder.iterdir()):
        raise StartupError(f"{folder} is not empty")
    entries = [{"model": model}] if model else _entries(Settings())
    if revision:
        entries[0]["revision"] = revision
    models = [_model_of(entry) for entry in entries]
    models += [find(entry["draft_model"], "generation") for entry in entries if "draft_model" in entry]
    if carry and any(checkpoint_of(each).commit for each in models):
        _download(entries)
    _copy_code(folder)
    copies = _Copies(folder, carry)
    first, *extra = map(copies.of_entry, entries)
    written = first | ({"extra_models": extra} if extra else {})
    (folder / DEFAULT_FILE).write_text(yaml.safe_dump(written, sort_keys=False))
    (folder / ".gitignore").write_text(f".env\n__pycache__/\n/{PROJECT_MODELS}/\n")


def _entries(settings: Settings) -> list[Entry]:
    first = settings.model_dump(include=set(ExtraModel.model_fields), exclude_defaults=True)
    return [{"model": settings.model} | first, *(each.model_dump(exclude_none=True) for each in settings.extra_models)]


def _model_of(entry: Entry) -> Model:
    """Under the name that its location gives it."""
    return find(entry["model"], entry.get("task"), revision=entry.get("revision"))


def _download(entries: list[Entry]) -> None:
    """By loading each in turn, which fetches just the files that it needs."""
    first, *extra = [entry | {"on_demand": False} for entry in entries]
    export(first | {"extra_models": extra})
    for runner in template_runners():
        with runner:
            pass


class _Copies:
    """Files that are not the hub's are always copied, since they would not be in the Bento."""

    def __init__(self, project: Path, carry: bool) -> None:
        self._folder = project / PROJECT_MODELS
        self._carry = carry
        self._names: list[str] = []

    def of_entry(self, entry: Entry) -> Entry:
        """The same settings, as the project has them."""
        model = _model_of(entry)
        written = {name: value for name, value in entry.items() if name != "revision"}
        written |= self._of_model(model)
        if written["model"] != model.name:
            written.setdefault("name", model.name)
        if draft := entry.get("draft_model"):
            written["draft_model"] = self._of_model(find(draft, "generation"))["model"]
        if adapters := entry.get("adapters"):
            written["adapters"] = {name: self._of_adapter(name, location) for name, location in adapters.items()}
        if (template := entry.get("chat_template")) and not is_template(template):
            written["chat_template"] = self._of_file(Path(template).expanduser())
        return written

    def _of_model(self, model: Model) -> Entry:
        checkpoint = checkpoint_of(model)
        if checkpoint.commit and not self._carry:
            return {"model": model.name} | ({"revision": checkpoint.revision} if checkpoint.revision else {})
        name = self._place(model.name, may_keep_name=bool(checkpoint.commit) or not self._names)
        checkpoint.copy_to(self._folder / name)
        return {"model": name}

    def _of_adapter(self, name: str, location: str) -> str:
        files = AdapterFiles.find(name, location)
        if files.repository.commit and not self._carry:
            return location
        place = self._place("adapter")
        files.copy_to(self._folder / place)
        return place

    def _of_file(self, file: Path) -> str:
        place = self._place(file.name)
        (self._folder / place).parent.mkdir(parents=True)
        shutil.copyfile(file, self._folder / place)
        return f"{PROJECT_MODELS}/{place}"

    def _place(self, name: str, may_keep_name: bool = False) -> str:
        """A numbered folder keeps it apart from others of its name, and a GGUF file from another's `mmproj`."""
        if name in self._names or not may_keep_name:
            name = f"{len(self._names) + 1}/{name}"
        self._names.append(name)
        return name


def _copy_code(folder: Path) -> None:
    from bentobelt.serving.bentoml.image import LEFT_OUT, copy_source  # which imports much of BentoML

    copy_source(folder)
    shutil.copytree(TEMPLATE / "runners", folder / "runners", ignore=LEFT_OUT)
    for name in ("service.py", "bentofile.yaml"):
        shutil.copy(TEMPLATE / name, folder)
