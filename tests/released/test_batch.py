"""Outputs that the release's `bentobelt batch` wrote, with these arguments, are resumed and not redone."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from bentobelt.cli.main import main
from tests.names import SMOLLM

BATCH = Path(__file__).parent / "ead571f" / "batch"
JOBS = {
    "chat": ["prompts.txt", "--max-tokens", "4", "--temperature", "0"],
    "raw": ["prompts.txt", "--raw", "--model", SMOLLM, "--max-tokens", "4", "--seed", "1"],
    "requests": ["requests.jsonl", "--max-tokens", "4", "--temperature", "0"],
}


def outline(line):
    record = json.loads(line)
    status = record["response"]["status_code"] if record["response"] else None
    return list(record), record["id"], record["custom_id"], status, record["error"]


@pytest.mark.parametrize("job", JOBS)
def test_an_output_that_was_cut_short_is_resumed_with_the_same_ids(server, tmp_path, job):
    source, *flags = JOBS[job]
    records = (BATCH / f"{job}.out.jsonl").read_bytes().splitlines(keepends=True)
    done = len(records) - 2
    out = tmp_path / "out.jsonl"
    out.write_bytes(b"".join(records[:done]) + records[done][:60])

    result = CliRunner().invoke(main, ["batch", str(BATCH / source), *flags, "-o", str(out), "--url", server.url])

    assert result.exit_code == (job == "requests"), result.output  # some of which fail
    assert f"{done} were done before" in result.output
    resumed = out.read_bytes().splitlines(keepends=True)
    assert resumed[:done] == records[:done]  # a reply has a random id, so one that was redone would differ
    assert list(map(outline, resumed)) == list(map(outline, records))
