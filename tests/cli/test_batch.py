import json
import subprocess

import pytest

from tests.cli.commands import BIN, run
from tests.waiting import eventually

pytestmark = pytest.mark.slow


def records(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def texts(file):
    return [(record["custom_id"], record["response"]["body"]["choices"]) for record in records(file)]


def test_a_killed_batch_resumes_and_a_server_gives_the_same_results(served, tiny, tmp_path):
    source, local, remote = tmp_path / "prompts.txt", tmp_path / "local.jsonl", tmp_path / "remote.jsonl"
    source.write_text("".join(f"prompt {index}\n" for index in range(100)))
    options = ["batch", str(source), "--temperature", "0", "--max-tokens", "40"]
    with subprocess.Popen([BIN / "bentobelt", *options, "-o", local, "--model", tiny, "--in-flight", "1"]) as process:
        eventually(lambda: local.exists() and local.read_bytes().count(b"\n") >= 3)
        process.kill()
    assert "were done before" in run(*options, "-o", local, "--model", tiny).stderr
    assert "not from this input" in run(*options, "-o", local, "--model", "another").stderr
    assert "100 requests" in run(*options, "-o", remote, "--url", served.url, "--api-key", "key").stderr
    assert texts(local) == texts(remote)
    assert [name for name, _ in texts(local)] == [f"line-{number}" for number in range(1, 101)]


def test_a_batch_of_jsonl_may_mix_routes_and_bad_lines(served, tmp_path):
    bodies = [("embeddings", {"input": "a"}), ("completions", {"prompt": ""}), ("completions", {"prompt": "a"})]
    lines = [
        json.dumps({"custom_id": route, "method": "POST", "url": f"/v1/{route}", "body": body})
        for route, body in bodies
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    done = run("batch", tmp_path / "in", "-o", tmp_path / "out", "--url", served.url, "--api-key", "key")
    assert (done.returncode, "1 of them errors" in done.stderr) == (1, True)
    assert [record["response"]["status_code"] for record in records(tmp_path / "out")] == [200, 400, 200]


def test_a_batch_stops_at_a_wrong_model_and_fails_if_every_request_does(served, tmp_path):
    (tmp_path / "in").write_text("one\ntwo")
    options = "batch", tmp_path / "in", "-o", tmp_path / "out", "--url", served.url, "--api-key", "key"
    done = run(*options, "--model", "wrong")
    assert (done.returncode, "only tiny" in done.stderr, (tmp_path / "out").read_bytes()) == (1, True, b"")
    done = run(*options, "--max-tokens", 9999)
    assert (done.returncode, done.stderr.count("the context is 512")) == (1, 1)


@pytest.mark.parametrize("out", ["/dev/null", "/dev/stdout"])
def test_a_batch_may_write_to_a_device_or_a_pipe(served, tmp_path, out):
    (tmp_path / "in").write_text("one\ntwo")
    done = run("batch", tmp_path / "in", "-o", out, "--url", served.url, "--api-key", "key", "--max-tokens", 2)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 2 if "stdout" in out else 0)
