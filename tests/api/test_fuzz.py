import subprocess
import sys

import pytest

from benchmarks import servers
from tests.names import EMBEDDER, RERANKER


@pytest.fixture(scope="module")
def small(tiny):
    with servers.bentoml(
        BENTOBELT_MODEL=tiny, BENTOBELT_MAX_CONTEXT=64, BENTOBELT_EXTRA_MODELS=f"{EMBEDDER},{RERANKER}"
    ) as server:
        yield server


@pytest.mark.parametrize("spec", ["openapi.json", "docs.json"])
def test_schemathesis_finds_no_server_error(small, spec, tmp_path):
    options = "--checks not_a_server_error --seed 0 --max-examples 40 --phases fuzzing --suppress-health-check all"
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"{small.url}/{spec}",
        "--url",
        small.url,
        *options.split(),
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "passed" in done.stdout
