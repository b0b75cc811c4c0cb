import logging
import subprocess
import sys
import threading

import pytest

from bentobelt.kernels.cpu import compiling, thread_pool
from bentobelt.serving.bentoml import image

pytestmark = pytest.mark.slow

START = """
from bentobelt.kernels.cpu import thread_pool
thread_pool.ThreadPool(1)
print(sum(thread_pool.compiled_work().stats.cache_hits.values()))
"""


def test_a_second_start_loads_the_kernels_from_the_cache_wherever_the_sources_lie(tmp_path):
    thread_pool.ThreadPool(1)
    image.copy_source(tmp_path)
    assert int(subprocess.check_output([sys.executable, "-c", START], cwd=tmp_path)) == 1


def successor(x):
    return x + 1


def test_a_first_start_runs_the_cached_code_too_and_a_damaged_cache_is_rebuilt(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    caplog.set_level(logging.INFO, "bentobelt")

    def compilations():
        compiled = compiling.entry(successor, "int64(int64)")
        assert compiled(1) == 2
        assert not compiled.stats.cache_misses
        return caplog.text.count("Compiling the kernels")

    assert [compilations(), compilations()] == [1, 1]
    (compiled,) = tmp_path.rglob("*.nbc")
    compiled.write_bytes(compiled.read_bytes()[:1000])
    assert compilations() == 1
    for file in tmp_path.rglob("*.pickle"):
        file.write_bytes(file.read_bytes()[:1000])
    assert [compilations(), compilations()] == [2, 2]


def test_a_teams_followers_end_while_a_forked_child_lives():
    before = set(threading.enumerate())
    threads = thread_pool.ThreadPool(3)
    pipe = [
        int(threads._board[end // thread_pool.WORD_BYTES]) for end in (thread_pool.PIPE_READ, thread_pool.PIPE_WRITE)
    ]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=pipe):
        del threads
        assert set(threading.enumerate()) <= before
