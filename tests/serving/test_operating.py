"""What an operator does to a running server's files and processes, and what its log then says."""

import hashlib
import json
import os
import shutil

import httpx
import psutil
import pytest
import yaml

from benchmarks import servers
from tests import tiny as models
from tests.adapting import adapted
from tests.cli.commands import BIN
from tests.serving.test_admin import answer, complete
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases").resolve()
    model = models.build("llama")
    for seed, name in enumerate(("poet", "clerk", "scribe")):
        adapted(model, folder / name, seed)
    for name in ("one", "two", "three", "four", "spare"):
        model.lm_head.weight *= 1.1
        models.save(model, folder / name)
    (folder / "current").symlink_to("one")
    return folder


@pytest.fixture(scope="module")
def served(files):
    settings = {
        "model": "./current",
        "name": "chat",
        "adapters": {"poet": "./poet", "clerk": "./clerk"},
        "extra_models": ["./spare"],
        "admin_key": "admin-key",
        "log_format": "json",
    }
    (files / "bentobelt.yaml").write_text(yaml.safe_dump(settings))
    with servers.running([str(BIN / "bentobelt"), "serve"], cwd=files) as server:
        yield server


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, timeout=120, headers={"x-api-key": "admin-key"}) as session:
        yield session


def change(http, action, **fields):
    return http.post(f"/admin/{action}", json=fields)


def sources(http):
    return {card["id"]: (card["location"], card["digest"]) for card in http.get("/v1/models").json()["data"]}


def source(folder, name="model.safetensors"):
    return str(folder), "sha256:" + hashlib.sha256((folder / name).read_bytes()).hexdigest()


def test_a_link_is_followed_anew_by_a_replacement_and_not_by_a_reload_and_the_checkpoint_is_named(http, files):
    first = answer(http, "chat")
    assert sources(http)["poet"] == source(files / "poet", "adapter_model.safetensors")
    (files / "current").unlink()
    (files / "current").symlink_to("two")
    change(http, "unload", name="chat")
    assert (answer(http, "chat"), sources(http)["chat"]) == (first, source(files / "one"))
    listed = change(http, "replace", name="chat").json()["models"][0]
    assert answer(http, "chat") != first
    assert sources(http)["chat"] == (listed["location"], listed["digest"]) == source(files / "two")


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "adapter_config.json"])
def test_a_damaged_adapter_fails_alone_until_it_is_replaced(http, files, name):
    before = {model: answer(http, model) for model in ("chat", "poet", "clerk")}
    file = files / "clerk" / name
    whole = file.read_bytes()
    os.truncate(file, 100)
    assert change(http, "replace", name="chat").status_code == 400
    change(http, "unload", name="chat")
    assert (answer(http, "chat"), answer(http, "poet")) == (before["chat"], before["poet"])
    refusal = complete(http, "clerk")
    assert (refusal.status_code, name in refusal.text) == (503, True)
    assert name in http.get("/status/models").json()["models"][0]["adapter_states"]["clerk"]["error"]
    file.write_bytes(whole)
    change(http, "replace", name="clerk")
    assert answer(http, "clerk") == before["clerk"]


def test_a_worker_that_is_started_after_a_crash_has_the_admins_changes(http, served, files):
    for action, fields in (
        ("replace", {"name": "chat", "model": str(files / "three"), "max_context": 99}),
        ("add", {"name": "scribe", "model": str(files / "scribe"), "parent": "chat"}),
        ("remove", {"name": "poet"}),
        ("remove", {"name": "spare"}),
        ("add", {"name": "added", "model": str(files / "four")}),
        ("add", {"name": "lost", "model": str(files / "two")}),
    ):
        change(http, action, **fields).raise_for_status()
    before = {name: answer(http, name) for name in ("chat", "added", "clerk", "scribe")}
    listed = sources(http)
    for gone in ("one", "two", "spare", "poet"):
        shutil.rmtree(files / gone)
    (worker,) = psutil.Process(served.process.pid).children()
    state = worker.environ()["_BENTOBELT_STATE"]
    worker.kill()
    eventually(lambda: served.log.count('"Ready: ') == 2)
    with httpx.Client(base_url=served.url, timeout=120) as again:
        assert {name: answer(again, name) for name in before} == before
        assert sources(again) == listed | {"lost": (None, None)}
        assert [complete(again, name).status_code for name in ("poet", "spare", "lost")] == [404, 404, 503]
        assert "context is 99" in complete(again, "chat", max_tokens=99).text
    assert "takes over the admin's changes: 'spare' stays removed" in served.log
    served.process.terminate()
    eventually(lambda: not os.path.exists(state))


def test_every_line_of_the_log_is_json_and_a_request_has_its_fields(http, served):
    lines = [json.loads(line) for line in served.log.splitlines()]
    request = next(line for line in lines if line.get("path") == "/v1/completions")
    assert (request["level"], request["status"], request["models"], request["output_tokens"]) == (
        "info",
        200,
        ["chat"],
        12,
    )
