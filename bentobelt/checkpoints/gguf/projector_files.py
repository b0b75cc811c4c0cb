"""Finding and reading the `mmproj` file that has a GGUF model's vision tower."""

import functools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from bentobelt.checkpoints import digests
from bentobelt.checkpoints.gguf import names
from bentobelt.checkpoints.gguf.choosing import listed_names
from bentobelt.checkpoints.gguf.index import Index
from bentobelt.checkpoints.repository import Repository
from bentobelt.checkpoints.vision import VisionFiles
from bentobelt.checkpoints.weights import Weights
from bentobelt.errors import Unsupported, brief

if TYPE_CHECKING:
    from bentobelt.checkpoints.gguf.files import GgufFiles

logger = logging.getLogger(__name__)

PLACEHOLDERS = {  # by the architectures that may have a tower: the token that such a model's vocabulary has
    "llama": ("<image>", "[IMG]"),
    "mistral3": ("[IMG]",),
    "gemma3": ("<start_of_image>",),
    "gemma4": ("<|image|>",),
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), ("<|image_pad|>",)),
}
TYPES = ("F16", "BF16", "Q8_0", "F32")  # in the order in which they are taken, after the model's own


def find_tower(files: "GgufFiles", model: str, index: Index) -> VisionFiles | None:
    """`model` is the name of the text model's first file. Of a file that does not fit it, only the header is read."""
    tokenizer = files.file("tokenizer.json")
    wanted = PLACEHOLDERS.get(index.architecture, ())
    vocabulary = tokenizer.read_text("utf-8") if wanted and tokenizer else ""
    if not any(json.dumps(token) in vocabulary for token in wanted):
        return None
    text_config = json.loads((files.file("config.json") or files.path).read_bytes())
    reason = "no mmproj file of its own was found beside it"
    for name in _candidates(files.repository, model):
        try:
            if size := files.repository.size(name):
                return _read(files, name, size, text_config, index)
        except ValueError as error:
            reason = f"{name!r} cannot be its vision tower: {brief(error)}"
    raise Unsupported(reason)


def _candidates(repository: Repository, model: str) -> list[str]:
    listed = listed_names(repository)
    if listed is not None:
        return projectors_among(listed, model, is_shared=not repository.commit)
    usual = ("mmproj-{1}.gguf", "mmproj-{0}-{1}.gguf", "mmproj-model-{1}.gguf")  # for a hub that lists nothing
    return [form.format(names.without_tag(model), tag) for tag in ("F16", "f16", "Q8_0") for form in usual]


def projectors_among(listed: Iterable[str], model: str, is_shared: bool) -> list[str]:
    """Best first. In a folder that `is_shared` with other models, one that is named after another is left out."""
    stem = _stem(model)
    folders = {PurePosixPath(model).parent, PurePosixPath(".")}
    found = [name for name in listed if names.is_projector(name) and PurePosixPath(name).parent in folders]
    if is_shared:
        found = [name for name in found if _stem(name) in ("", "model", stem)]
    order = [names.tag_of(model).upper(), *TYPES]

    def rank(name: str) -> tuple[bool, int, str]:
        tag = names.tag_of(name).upper()
        return _stem(name) != stem, order.index(tag) if tag in order else len(order), name

    return sorted(found, key=rank)


def _stem(name: str) -> str:
    """What is left of a file's name without its type."""
    words = re.split(r"[-._ ]+", re.sub("mmproj", "", names.without_tag(name).lower()))
    return "".join(word for word in words if not names.TYPE_TAG.fullmatch(word))


def _read(files: "GgufFiles", name: str, size: int, text_config: dict[str, Any], text: Index) -> VisionFiles:
    from bentobelt.checkpoints.gguf import projector, reader, tensors  # they import torch and gguf
    from bentobelt.checkpoints.gguf.header import read_header

    repository = files.repository
    with repository.open(name) as stream:
        header = read_header(stream, size)
    stored = tensors.locate(header, 0, size)
    tower = projector.read_tower(header.metadata, stored, text_config, text)

    @functools.cache
    def fetch() -> Any:
        logger.info("%s takes its vision tower from %s", files.location, name)
        return repository.file(name)

    @contextmanager
    def open_weights() -> Iterator[Weights]:
        with reader.open_weights(files.location, [fetch()], Index(tower.entries, [size], None)) as weights:
            yield projector.with_derived(weights)

    def fingerprint() -> str:
        return digests.stamp([fetch()]) if repository.commit else digests.digest([fetch()])

    return VisionFiles(tower.config, tower.preprocessing, open_weights, fingerprint, stored_bytes=size)
