"""How users name a GGUF model, and how publishers name its files."""

import os
import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import NamedTuple

SHARD = re.compile(r"-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)$", re.IGNORECASE)
TYPE_TAG = re.compile(r"(UD-)?([IT]?Q\d(_[A-Z\d]+)*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)", re.IGNORECASE)
HUB_ID = r"\w[\w.-]*/\w[\w.-]*"


class Reference(NamedTuple):
    repository: str  # a folder or a hub id
    choice: str  # a file's name there, or a tag such as Q4_K_M


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_hub_id(name: str) -> bool:
    return re.fullmatch(HUB_ID, name) is not None


def parse(location: str) -> Reference | None:
    """None for a model in another format."""
    folder, name = os.path.split(location)
    if os.path.isdir(location):
        return None
    if os.path.isfile(location):
        return Reference(folder or ".", name)
    repository, _, choice = location.rpartition(":")
    if choice and (os.path.isdir(repository) or is_hub_id(repository)):
        return Reference(repository, choice)
    if not is_gguf(location):
        return None
    if not os.path.isdir(folder):
        if is_hub_id(location):  # a repository's own name may end so
            return None
        if on_hub := re.fullmatch(rf"({HUB_ID})/(.+)", location):
            return Reference(on_hub[1], on_hub[2])
    return Reference(folder or ".", name)


def shard_names(name: str) -> list[str]:
    """Those of all the files of a model, given any one."""
    shard = SHARD.search(name)
    if not shard or not 0 < int(shard["number"]) <= int(shard["count"]):
        return [name]
    stem = name[: shard.start()]
    numbers = range(1, int(shard["count"]) + 1)
    return [f"{stem}-{number:05}-of-{shard['count']}{shard['suffix']}" for number in numbers]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each. Projectors and importance matrices are often published beside them."""
    models = set()
    for name in filter(is_gguf, names):
        own = PurePosixPath(name).name.lower()
        if "mmproj" not in own and not own.startswith(("imatrix", ".")):
            models.add(shard_names(name)[0])
    return sorted(models)


def matching_exactly(choice: str, names: Collection[str]) -> list[str]:
    """The models with this name or tag. Case does not matter, unless only it tells two files apart."""
    if is_gguf(choice):
        return [name for name in names if name == choice] or [name for name in names if name.lower() == choice.lower()]
    return [name for name in models_among(names) if tag_of(name).lower() == choice.lower()]


def matching(choice: str, names: Collection[str]) -> list[str]:
    """The models that fit it best, of all that there are: failing a tag, any word of a name will do."""
    word = re.compile(rf"(^|[-._/]){re.escape(choice)}[-./]", re.IGNORECASE)
    return matching_exactly(choice, names) or [name for name in models_among(names) if word.search(name)]


def choices(names: Iterable[str]) -> str:
    """For a message: each model's tag, or its file's name if that is needed to tell it."""
    models = models_among(names)
    tags = [tag_of(name).upper() for name in models]
    shown = [tag if tag and tags.count(tag) == 1 else name for name, tag in zip(models, tags, strict=True)]
    return ", ".join(each if each.isprintable() else repr(each) for each in sorted(shown))


def conventional_names(hub_id: str, tag: str) -> list[str]:
    """For a hub that lists nothing."""
    model = re.sub(r"[-._]gguf$", "", hub_id.rpartition("/")[2], flags=re.IGNORECASE)
    names = []
    for spelled in (tag.upper(), tag.lower()):
        names += [
            f"{model}-{spelled}",
            f"{model}.{spelled}",
            f"{model.lower()}-{spelled}",
            f"{model.lower()}.{spelled}",
        ]
    return [f"{name}.gguf" for name in dict.fromkeys(names)]


def tag_of(name: str) -> str:
    """The type with which a file's name ends, if it does."""
    stem = SHARD.sub(".gguf", name)[: -len(".gguf")]
    found = re.search(rf"(?:^|[-._/])({TYPE_TAG.pattern})$", stem, re.IGNORECASE)
    return found[1] if found else ""


def without_tag(name: str) -> str:
    """A file's own name, without its type and its ending."""
    stem = SHARD.sub(".gguf", PurePosixPath(name).name)[: -len(".gguf")]
    return stem.removesuffix(tag_of(name)).rstrip("-._")


def is_projector(name: str) -> bool:
    own = PurePosixPath(name).name.lower()
    return is_gguf(name) and "mmproj" in own and not own.startswith(".")
