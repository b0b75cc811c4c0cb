import os

import numpy as np
import pytest

from bentobelt import disk_cache
from bentobelt.disk_cache import CacheEntry


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_an_entry_with_another_stamp_is_missing_and_is_overwritten():
    old, new = (CacheEntry("weights", ["model"], stamp) for stamp in ("old code", "new code"))
    old.write({"matrix": np.arange(3)})
    assert new.read() is None
    new.write({"matrix": np.arange(4)})
    assert new.read()["matrix"].tolist() == [0, 1, 2, 3]
    assert list(new.file.parent.iterdir()) == [new.file]


def test_an_entry_that_is_cut_short_anywhere_is_missing():
    entry = CacheEntry("weights", ["model"])
    entry.write({"matrix": np.arange(20)})
    whole = entry.file.read_bytes()
    for length in range(len(whole)):
        entry.file.write_bytes(whole[:length])
        assert entry.read() is None


def test_an_entry_of_several_pieces_is_read_back():
    entry = CacheEntry("weights", ["model"])
    entry.write(np.arange(1_300_000))
    assert np.array_equal(entry.read(), np.arange(1_300_000))


def test_arrays_are_checked_only_once_their_file_has_been_written_to(monkeypatch):
    entry = CacheEntry("weights", ["model"])
    entry.write(np.arange(5000))
    with monkeypatch.context() as unread:
        unread.delattr(disk_cache, "_checksum")
        assert entry.read()[-1] == 4999
    os.utime(entry.file)
    assert entry.read()[-1] == 4999
    entry.write(np.arange(5000))
    with entry.file.open("r+b") as file:
        file.write(b"\1")
    assert entry.read() is None
