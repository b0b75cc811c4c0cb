"""Where a model's files are: in a folder, or at one commit on the hub."""

import functools
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias

import huggingface_hub
from huggingface_hub import constants, errors

from bentobelt.checkpoints.remote import open_remote
from bentobelt.errors import StartupError, brief

logger = logging.getLogger(__name__)

PROBE_SECONDS = 5  # for a hub to show that it is there


@dataclass(frozen=True)
class Folder:
    folder: Path
    commit = None

    def file(self, name: str) -> Path | None:
        path = self.folder / name
        return path if path.is_file() else None

    def size(self, name: str) -> int | None:
        file = self.file(name)
        return file.stat().st_size if file else None

    def names(self) -> list[str]:
        """Of the files in it, and in its folders, where publishers put a split model."""
        paths = [*self.folder.glob("*"), *self.folder.glob("*/*")]
        return [path.relative_to(self.folder).as_posix() for path in paths if path.is_file()]

    def open(self, name: str) -> IO[bytes]:
        return (self.folder / name).open("rb")


@dataclass(frozen=True)
class Snapshot:
    """Files are asked for by name, since a mirror may not list them, and from the cache first."""

    hub_id: str
    folder: Path  # the cache's, for the commit. It holds only what has been fetched
    fetched_last: tuple[str, ...] = ()  # any of these in the cache shows that all that is needed is there
    _absent: set[str] = field(default_factory=set, init=False, repr=False, compare=False)

    @property
    def commit(self) -> str:
        return self.folder.name

    def file(self, name: str) -> Path | None:
        """None only if there is no such file. Any other failure raises StartupError."""
        if (self.folder / name).is_file():
            return self.folder / name
        if self._is_known_absent(name):
            return None
        try:
            return Path(huggingface_hub.hf_hub_download(self.hub_id, name, revision=self.commit))
        except Exception as error:
            self._note_absence(name, error)
        return None

    def size(self, name: str) -> int | None:
        """As `file`, without fetching it."""
        if (self.folder / name).is_file():
            return (self.folder / name).stat().st_size
        if self._is_known_absent(name):
            return None
        try:
            return huggingface_hub.get_hf_file_metadata(self._url(name)).size
        except Exception as error:
            self._note_absence(name, error)
        return None

    def open(self, name: str) -> IO[bytes]:
        """If the hub can give parts of a file, only those that are read are fetched."""
        remote = None if (self.folder / name).is_file() else open_remote(self._url(name))
        return remote or (self.file(name) or self.folder / name).open("rb")

    def log_commit(self) -> None:
        _log_commit(self.hub_id, self.commit)

    @functools.cached_property
    def starts_offline(self) -> bool:
        """It was fetched before, and the hub cannot be reached. A hub that answers with an error is not offline."""
        if not any((self.folder / name).is_file() for name in self.fetched_last):
            return False
        try:
            huggingface_hub.get_hf_file_metadata(self._url("config.json"), timeout=PROBE_SECONDS)
        except Exception as error:
            return not isinstance(error, errors.HfHubHTTPError)
        return False

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.hub_id, name, revision=self.commit)

    def _is_known_absent(self, name: str) -> bool:
        noted = self.folder.parents[1] / ".no_exist" / self.commit / name  # by the hub's library
        if name in self._absent or noted.is_file():
            return True
        if self.starts_offline:
            _warn_of_offline_start(self.hub_id)
        return self.starts_offline

    def _note_absence(self, name: str, error: Exception) -> None:
        """Raises StartupError for an error that means anything else.

        The hub says when a commit lacks a file, and its library notes that for good. A mirror's 404 is bare. It may
        be for the whole repository, or pass, so it is believed only while other files are given, and is not kept.
        """
        if not is_absent(error) or not (isinstance(error, errors.RemoteEntryNotFoundError) or self._is_served):
            cause = brief(error.__cause__ or error)
            raise StartupError(f"cannot fetch {name} of {self.hub_id!r} from the hub: {cause}") from None
        self._absent.add(name)

    @property
    def _is_served(self) -> bool:
        """Whether the hub still gives a file that it gave before."""
        known = min((path.name for path in self.folder.glob("*") if path.is_file()), default=None)
        try:
            return known is None or bool(huggingface_hub.get_hf_file_metadata(self._url(known)))
        except Exception:
            return False


Repository: TypeAlias = Folder | Snapshot


def locate(location: str, revision: str | None, config: str, weight_files: tuple[str, ...]) -> Repository | None:
    """A folder, or else the commit on the hub that has the file `config`. None if the hub says that it has none."""
    if Path(location).is_dir():
        return Folder(Path(location))
    try:
        file = huggingface_hub.try_to_load_from_cache(location, config, revision=revision)
        if not isinstance(file, str):
            file = huggingface_hub.hf_hub_download(location, config, revision=revision)
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        raise hub_refusal(location, revision, error) from None
    return Snapshot(location, Path(file).parent, fetched_last=weight_files)


class Listing(NamedTuple):
    commit: str
    names: list[str]


def list_hub(hub_id: str, revision: str | None) -> Listing | None:
    """None if the hub lists nothing for it, as a mirror may not."""
    try:
        found = huggingface_hub.HfApi(endpoint=constants.ENDPOINT).model_info(hub_id, revision=revision)
    except errors.GatedRepoError:
        raise
    except errors.HfHubHTTPError:
        return None
    return Listing(str(found.sha), [file.rfilename for file in found.siblings or ()])


def cached_snapshot(hub_id: str, revision: str | None) -> Snapshot | None:
    """The commit that `revision` meant when it was last fetched."""
    reference = _reference(hub_id, revision)
    commit = reference.read_text() if reference.is_file() else revision or ""
    folder = _cache_folder(hub_id) / "snapshots" / commit
    return Snapshot(hub_id, folder) if commit and folder.is_dir() else None


def snapshot_at(hub_id: str, revision: str | None, commit: str) -> Snapshot:
    """Notes, as the hub's library does when it fetches by `revision`, which commit that means."""
    if revision != commit:
        reference = _reference(hub_id, revision)
        with suppress(OSError):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit)
    return Snapshot(hub_id, _cache_folder(hub_id) / "snapshots" / commit)


def _reference(hub_id: str, revision: str | None) -> Path:
    return _cache_folder(hub_id) / "refs" / (revision or constants.DEFAULT_REVISION)


def _cache_folder(hub_id: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *hub_id.split("/")]))


def is_absent(error: BaseException | None) -> bool:
    """Of a file. Only a 404 says so. A mirror's is bare, and may come as the cause of a LocalEntryNotFoundError."""
    if isinstance(error, errors.LocalEntryNotFoundError):
        error = error.__cause__
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def hub_refusal(location: str, revision: str | None, error: Exception) -> StartupError:
    """For a failure of the first request for a model."""
    wanted = location + (f" at {revision}" if revision else "")
    if isinstance(error, errors.HFValidationError):
        where = "" if Path(location).is_absolute() else f" in {Path.cwd()}"
        return StartupError(f"{location!r} is not a folder{where}, and not a valid hub id")
    if isinstance(error, errors.GatedRepoError):
        return StartupError(f"the model {wanted!r} is gated: accept its terms on the hub, and set HF_TOKEN")
    cause = brief(error.__cause__ or error)
    return StartupError(f"the model {wanted!r} is not a folder, and the hub does not give it: {cause}")


def read_json(file: Path | None, location: str) -> Any:
    if file is None:
        return None
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise StartupError(f"{file.name} of {location!r} is not valid JSON: {error}") from None


@functools.cache
def _warn_of_offline_start(hub_id: str) -> None:
    logger.warning("The hub cannot be reached, so files of %s that are not cached are taken not to exist", hub_id)


@functools.cache
def _log_commit(hub_id: str, commit: str) -> None:
    logger.info("%s is loaded from commit %s", hub_id, commit)
