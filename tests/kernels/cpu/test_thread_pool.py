import gc
import logging
import subprocess
import sys
import threading

import numpy as np
import pytest

from bentobelt.errors import StartupError
from bentobelt.kernels.cpu import compiling, thread_pool
from bentobelt.kernels.cpu.scalars import longs
from bentobelt.serving.bentoml import image

pytestmark = pytest.mark.slow

START = """
import logging
from bentobelt.kernels.cpu import thread_pool
logging.basicConfig(level=logging.INFO)
thread_pool.ThreadPool(1)
"""


def test_a_second_start_loads_the_kernels_from_the_cache_wherever_the_sources_lie(tmp_path):
    thread_pool.ThreadPool(1)
    image.copy_source(tmp_path)
    done = subprocess.run([sys.executable, "-c", START], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "Compiling" not in done.stderr


def increment(address):
    longs(address)[0] += 1


def mistyped(address):
    address.nothing()


def test_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO, "bentobelt")

    def compilations():
        number = np.array([1])
        compiling.entries(increment)[0](number.ctypes.data)
        assert number == 2
        return caplog.text.count("Compiling the kernels")

    assert [compilations(), compilations()] == [1, 1]
    for file in tmp_path.rglob("*.pickle"):
        file.write_bytes(file.read_bytes()[:100])
    assert [compilations(), compilations()] == [2, 2]


def test_code_that_is_loaded_twice_as_by_two_replicas_has_one_lasting_address():
    addresses = {compiling.entries(increment)[0].address for _ in range(2)}
    gc.collect()
    number = np.array([1])
    entry = compiling.entries(increment)[0]
    entry(number.ctypes.data)
    assert (addresses, number) == ({entry.address}, 2)


def test_a_compilers_failure_stops_the_start_with_its_cause():
    with pytest.raises(StartupError, match="Unknown attribute 'nothing'"):
        compiling.entries(mistyped)


def test_a_teams_followers_end_while_a_forked_child_lives():
    before = set(threading.enumerate())
    threads = thread_pool.ThreadPool(3)
    pipe = [
        int(threads._board[end // thread_pool.WORD_BYTES]) for end in (thread_pool.PIPE_READ, thread_pool.PIPE_WRITE)
    ]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=pipe):
        del threads
        assert set(threading.enumerate()) <= before
