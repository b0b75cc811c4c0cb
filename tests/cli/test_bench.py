import json

import pytest

from tests.cli.commands import run

pytestmark = pytest.mark.slow


def test_bench_reports_a_table_and_json(served):
    assert "401: give it a valid key, with --api-key" in run("bench", "solo", "--url", served.url).stderr
    assert "context of 512" in run("bench", "prefix", "--url", f"{served.url}/v1", "--api-key", "key").stderr
    done = run("bench", "solo", "--url", served.url, "--api-key", "key", "--json", "-")
    (row,) = json.loads(done.stdout)
    assert (row["finished"], row["tokens_per_s"] > 0, done.stderr.split()[: len(row)]) == ("3/3", True, list(row))
