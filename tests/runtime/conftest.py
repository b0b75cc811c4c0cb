from concurrent.futures import ThreadPoolExecutor

import pytest

from bentobelt import Runner, Settings
from tests.runtime.runnables import Model


@pytest.fixture
def log():
    return []


@pytest.fixture
def runner(log):
    with Runner(Model, init={"log": log}, settings=Settings(max_waiting=8)) as started:
        yield started


@pytest.fixture
def callers():
    """Threads to call from."""
    with ThreadPoolExecutor(16) as threads:
        yield threads
