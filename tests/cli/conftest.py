import pytest

from benchmarks import servers
from tests.cli.commands import BIN
from tests.names import EMBEDDER


@pytest.fixture(scope="package")
def served(tiny):
    """By a relative path and flags, from a folder that is not the checkout."""
    with servers.running(
        [str(BIN / "bentobelt"), "serve", "./tiny", "--api-keys", "key", "--extra-models", EMBEDDER], cwd=tiny.parent
    ) as server:
        yield server
