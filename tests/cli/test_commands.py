import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks import servers
from tests.names import EMBEDDER
from tests.waiting import eventually

BIN = Path(sys.executable).parent


def run(*arguments, program="bentobelt", **options):
    return subprocess.run([BIN / program, *map(str, arguments)], capture_output=True, text=True, **options)


def texts(file):
    return [
        (each["custom_id"], each["response"]["body"]["choices"])
        for each in map(json.loads, file.read_bytes().splitlines())
    ]


@pytest.fixture(scope="module")
def served(tiny):
    """By a relative path and flags, from a folder that is not the checkout."""
    with servers.running(
        [str(BIN / "bentobelt"), "serve", "./tiny", "--api-keys", "key", "--extra-models", EMBEDDER], cwd=tiny.parent
    ) as server:
        yield server


def test_the_commands_appear_under_bentoml_belt():
    for listing in (run("--help").stdout, run("belt", "--help", program="bentoml").stdout):
        assert all(f"  {command} " in listing for command in ("serve", "chat", "batch", "bench", "init"))
    assert "--max-running" in run("belt", "serve", "--help", program="bentoml").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("serve /no/such", "not a folder"),
        ("serve --max-running 0", "max_running"),
        ("init .", "not empty"),
        ("serve own:Service", "bentoml serve"),
        ("serve own.py", "bentoml serve"),
    ],
)
def test_a_mistake_is_one_line(arguments, message):
    done = run(*arguments.split())
    (line,) = done.stderr.splitlines()
    assert (done.returncode, message in line) == (1, True)


def test_a_busy_port_is_one_line(served, tiny):
    (line,) = run("serve", tiny, "--port", httpx.URL(served.url).port).stderr.splitlines()
    assert "is in use" in line


def test_a_route_with_no_model_says_how_to_add_one(served):
    body, key = {"query": "a", "documents": ["b"]}, {"Authorization": "Bearer key"}
    reply = httpx.post(f"{served.url}/v1/rerank", json=body, headers=key)
    assert (reply.status_code, "extra_models" in reply.text) == (404, True)


def test_chat_answers_each_line(server):
    done = run("chat", "--url", server.url, "--max-tokens", 4, input="Hello\n\nAgain\n")
    assert (done.returncode, len(done.stdout.splitlines()) >= 2) == (0, True)


def test_bench_reports_a_table_and_json(served):
    assert "401: give it a valid key, with --api-key" in run("bench", "solo", "--url", served.url).stderr
    assert "context of 512" in run("bench", "prefix", "--url", f"{served.url}/v1", "--api-key", "key").stderr
    done = run("bench", "solo", "--url", served.url, "--api-key", "key", "--json", "-")
    (row,) = json.loads(done.stdout)
    assert (row["finished"], row["tokens_per_s"] > 0, done.stderr.split()[: len(row)]) == ("3/3", True, list(row))


def test_a_killed_batch_resumes_and_a_server_gives_the_same_results(served, tiny, tmp_path):
    source, local, remote = tmp_path / "prompts.txt", tmp_path / "local.jsonl", tmp_path / "remote.jsonl"
    source.write_text("".join(f"prompt {index}\n" for index in range(300)))
    options = ["batch", str(source), "--temperature", "0", "--max-tokens", "40"]
    with subprocess.Popen([BIN / "bentobelt", *options, "-o", local, "--model", tiny, "--in-flight", "1"]) as process:
        eventually(lambda: local.exists() and local.read_bytes().count(b"\n") >= 3)
        process.kill()
    assert "were done before" in run(*options, "-o", local, "--model", tiny).stderr
    assert "not from this input" in run(*options, "-o", local, "--model", "another").stderr
    assert "300 requests" in run(*options, "-o", remote, "--url", served.url, "--api-key", "key").stderr
    assert texts(local) == texts(remote)
    assert [name for name, _ in texts(local)] == [f"line-{number}" for number in range(1, 301)]


def test_a_batch_of_jsonl_may_mix_routes_and_bad_lines(served, tmp_path):
    bodies = [("embeddings", {"input": "a"}), ("completions", {"prompt": ""}), ("completions", {"prompt": "a"})]
    lines = [
        json.dumps({"custom_id": route, "method": "POST", "url": f"/v1/{route}", "body": body})
        for route, body in bodies
    ]
    (tmp_path / "in").write_text("\n".join(lines))
    assert (
        "1 of them errors"
        in run("batch", tmp_path / "in", "-o", tmp_path / "out", "--url", served.url, "--api-key", "key").stderr
    )
    assert [json.loads(line)["response"]["status_code"] for line in (tmp_path / "out").read_bytes().splitlines()] == [
        200,
        400,
        200,
    ]


def test_a_batch_stops_at_a_wrong_model_and_fails_if_every_request_does(served, tmp_path):
    (tmp_path / "in").write_text("one\ntwo")
    options = "batch", tmp_path / "in", "-o", tmp_path / "out", "--url", served.url, "--api-key", "key"
    done = run(*options, "--model", "wrong")
    assert (done.returncode, "only tiny" in done.stderr, (tmp_path / "out").read_bytes()) == (1, True, b"")
    done = run(*options, "--max-tokens", 9999)
    assert (done.returncode, done.stderr.count("the context is 512")) == (1, 1)


def test_a_wheel_writes_a_project_whose_bento_serves_by_tag_offline(tmp_path):
    site, project, home = tmp_path / "site", tmp_path / "project", tmp_path / "home"
    installed = run("install", "--no-deps", "--target", site, servers.ROOT, program="pip")
    assert installed.returncode == 0, installed.stderr
    assert not {"service.py", "runners", "tests"} & {each.name for each in site.iterdir()}
    variables = os.environ | {"PYTHONPATH": str(site), "BENTOML_HOME": str(home)}
    done = run("init", project, "--model", EMBEDDER, "--carry", env=variables, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for private in (".env", "runners/.env", ".venv/a.py", "tests/a.py"):
        (project / private).parent.mkdir(exist_ok=True)
        (project / private).touch()
    built = run("build", "--version", "one", program="bentoml", env=variables, cwd=project)
    assert built.returncode == 0, built.stdout + built.stderr
    source = home / "bentos/bentobelt/one/src"
    assert not {".env", ".venv", "tests", "template"} & {each.name for each in source.rglob("*")}
    assert (source / "bentobelt/serving/live.html").exists()
    with servers.bentoml(
        "bentobelt:one", cwd=tmp_path, BENTOML_HOME=home, HF_HOME=tmp_path / "empty", HF_HUB_OFFLINE=1
    ) as server:
        assert (
            len(
                httpx.post(f"{server.url}/v1/embeddings", json={"model": EMBEDDER, "input": "a"}).json()["data"][0][
                    "embedding"
                ]
            )
            == 384
        )


@pytest.mark.parametrize("out", ["/dev/null", "/dev/stdout"])
def test_a_batch_may_write_to_a_device_or_a_pipe(served, tmp_path, out):
    (tmp_path / "in").write_text("one\ntwo")
    done = run("batch", tmp_path / "in", "-o", out, "--url", served.url, "--api-key", "key", "--max-tokens", 2)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 2 if "stdout" in out else 0)


def test_a_port_that_is_no_number_is_one_line(tiny):
    (line,) = run("serve", tiny, env=os.environ | {"BENTOML_PORT": "three thousand"}).stderr.splitlines()
    assert "BENTOML_PORT must be a number" in line
