import os
import shutil
import subprocess
import sys
import threading

import pytest

from bentobelt import machine
from bentobelt.kernels.cpu import team

pytestmark = pytest.mark.slow

START = """
from bentobelt.kernels.cpu import team
team.Team(1)
print(sum(team.compiled_work().stats.cache_hits.values()))
"""


def test_a_second_start_loads_the_kernels_from_the_cache_and_a_damaged_one_is_rebuilt(tmp_path):
    def cache_hits():
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, "-c", START], env=variables))

    team.Team(1)
    shutil.copytree(machine.cache_folder() / "kernels", tmp_path / "bentobelt/kernels")
    assert cache_hits() == 1
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:1000])
    assert [cache_hits(), cache_hits()] == [0, 1]


def test_a_teams_followers_end_while_a_forked_child_lives():
    before = set(threading.enumerate())
    threads = team.Team(3)
    pipe = [int(threads._board[end // team.WORD_BYTES]) for end in (team.PIPE_READ, team.PIPE_WRITE)]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=pipe):
        del threads
        assert set(threading.enumerate()) <= before
