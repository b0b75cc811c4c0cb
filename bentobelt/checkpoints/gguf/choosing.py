"""Finding the file that a name means, in a folder or on the hub. No weights are fetched."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import huggingface_hub

from bentobelt.checkpoints import repository
from bentobelt.checkpoints.gguf import names
from bentobelt.checkpoints.gguf.names import Reference
from bentobelt.checkpoints.repository import Folder, Repository, Snapshot
from bentobelt.disk_cache import CacheEntry
from bentobelt.errors import StartupError


class Chosen(NamedTuple):
    repository: Repository
    names: list[str]  # of the model's files, in order


def choose(location: str, reference: Reference, revision: str | None) -> Chosen:
    if os.path.isdir(reference.repository):
        return _in_folder(location, Folder(Path(reference.repository)), reference.choice)
    if not names.is_hub_id(reference.repository):
        raise StartupError(f"cannot serve {location!r}: there is no such file")
    try:
        return _cached(reference, revision) or _on_hub(location, reference, revision)
    except StartupError:
        raise
    except Exception as error:
        raise repository.hub_refusal(location, revision, error) from None


def refuse_unchosen(location: str, revision: str | None) -> None:
    """For a folder or a repository that has no config.json. Raises StartupError if it has GGUF models."""
    listed: list[str] = []
    if os.path.isdir(location):
        listed = Folder(Path(location)).names()
    elif names.is_hub_id(location):
        with suppress(Exception):  # the caller has its own refusal
            listing = repository.list_hub(location, revision)
            listed = listing.names if listing else []
    if choices := names.choices(listed):
        raise StartupError(f"{location!r} has GGUF files: add one of these after a colon: {choices}") from None


def listed_names(found: Repository) -> list[str] | None:
    """Of all its files. None if the hub does not list them."""
    if isinstance(found, Folder):
        return found.names()
    kept: list[str] | None = _cached_listing(found).read()
    if kept is None and not found.starts_offline:
        with suppress(Exception):
            if listing := repository.list_hub(found.hub_id, found.commit):
                _cached_listing(found).keep(kept := listing.names)
    return kept


def _in_folder(location: str, folder: Folder, choice: str) -> Chosen:
    name = choice if folder.file(choice) else _pick(location, choice, folder.names())
    return Chosen(folder, names.shard_names(name))


def _cached(reference: Reference, revision: str | None) -> Chosen | None:
    """Only if all its files are there. A near match counts only if the hub was seen to have no better one."""
    snapshot = repository.cached_snapshot(reference.repository, revision)
    if snapshot is None:
        return None
    cached = Folder(snapshot.folder)
    if listed := _cached_listing(snapshot).read():
        found = names.matching(reference.choice, listed)
    else:
        found = names.matching_exactly(reference.choice, cached.names())
    if len(found) == 1 and all(map(cached.file, names.shard_names(found[0]))):
        return Chosen(snapshot, names.shard_names(found[0]))
    return None


def _cached_listing(snapshot: Snapshot) -> CacheEntry:
    return CacheEntry("listings", [str(snapshot.folder)])


def _on_hub(location: str, reference: Reference, revision: str | None) -> Chosen:
    hub_id = reference.repository
    listing = repository.list_hub(hub_id, revision)
    if listing:
        name = _pick(location, reference.choice, listing.names)
        snapshot = repository.snapshot_at(hub_id, revision, listing.commit)
        _cached_listing(snapshot).keep(listing.names)
        return Chosen(snapshot, names.shard_names(name))
    guesses = [reference.choice]
    if not names.is_gguf(reference.choice):
        guesses = names.conventional_names(hub_id, reference.choice)
    for name in guesses:
        try:
            found = huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(hub_id, name, revision=revision))
        except Exception as error:
            if not repository.is_absent(error):
                raise
        else:
            return Chosen(repository.snapshot_at(hub_id, revision, str(found.commit_hash)), names.shard_names(name))
    wanted = hub_id + (f" at {revision}" if revision else "")
    raise StartupError(
        f"cannot serve {location!r}: it is no file here, and the hub neither lists {wanted!r} nor has {guesses[0]!r} "
        "in it. Check the name, or give the file's own after the colon"
    )


def _pick(location: str, choice: str, listed: Collection[str]) -> str:
    found = names.matching(choice, listed)
    if len(found) == 1:
        return found[0]
    if found:
        raise StartupError(f"{location!r} could be any of {found}: give the file's name after the colon")
    others = names.choices(listed)
    there = f"The choices there are {others}" if others else "No GGUF model is there"
    raise StartupError(f"cannot serve {location!r}: there is no such file. {there}")
