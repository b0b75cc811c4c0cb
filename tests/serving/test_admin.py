"""Changing models, and counting by key, on a real server."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml
from click.testing import CliRunner

from benchmarks import servers
from bentobelt.cli.main import main
from tests import tiny as models
from tests.adapting import adapted
from tests.names import EMBEDDER
from tests.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("versions")
    model = models.build("llama")
    models.save(model, folder / "one" / "chat")
    for seed, name in enumerate(("poet", "clerk")):
        adapted(model, folder / name, seed, base="Org/Chat")
    adapted(model, folder / "foreign", base="Org/Other")
    model.model.layers[0].mlp.down_proj.weight *= -1
    models.save(model, folder / "two" / "chat")
    (models.save(model, folder / "cut" / "chat") / "model.safetensors").write_bytes(b"cut short")
    own_code = models.save(model, folder / "own" / "chat")
    config = json.loads((own_code / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}}
    (own_code / "config.json").write_text(json.dumps(config))
    (own_code / "code.py").write_text(f"open({str(folder / 'has run')!r}, 'w')")
    return folder


@pytest.fixture(scope="module")
def served(files):
    settings = {
        "model": str(files / "one" / "chat"),
        "adapters": {"poet": str(files / "poet")},
        "extra_models": [{"model": EMBEDDER, "name": "embedder", "on_demand": True}],
        "named_keys": {
            "team": "team-key",
            "trial": {"key": "trial-key", "tokens_per_minute": 10},
            "flood": {"key": "flood-key", "tokens_per_minute": 60},
        },
        "admin_key": "admin-key",
        "trust_remote_code": True,
    }
    (files / "settings.yaml").write_text(yaml.safe_dump(settings))
    with servers.bentoml(BENTOBELT_CONFIG=files / "settings.yaml") as server:
        yield server


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, timeout=120, headers={"x-api-key": "team-key"}) as session:
        yield session


@pytest.fixture
def command(served):
    def run(*arguments, key="admin-key"):
        return CliRunner().invoke(main, ["models", "--url", served.url, "--admin-key", key, *map(str, arguments)])

    return run


def complete(http, model, key="team-key", **fields):
    body = {"model": model, "prompt": "the name", "max_tokens": 12, "seed": 1, "ignore_eos": True, "logprobs": 0}
    return http.post("/v1/completions", json=body | fields, headers={"x-api-key": key})


def answer(http, model):
    return complete(http, model).raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"]


def test_adapters_are_listed_chosen_added_replaced_and_removed(http, command, files):
    cards = http.get("/v1/models").json()["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("chat", None), ("embedder", None), ("poet", "chat")]
    assert complete(http, "poet").json()["model"] == "poet"
    added = command("add", files / "clerk", "--adapter-of", "chat")
    assert "a restart goes back to the settings" in added.output
    base, poet, clerk = (answer(http, name) for name in ("chat", "poet", "clerk"))
    assert base != poet != clerk != base
    assert "made for 'Org/Other'" in command("replace", "clerk", files / "foreign").output
    assert "is an adapter: serve its base model" in command("add", files / "foreign").output
    assert "clerk is an adapter of chat" in command("unload", "clerk").output
    assert "only chat, embedder, poet, clerk" in command("remove", "clark").output
    unloaded = command("unload", "chat")
    assert unloaded.exit_code == 0
    assert "Its next request loads it again" in unloaded.output
    assert answer(http, "clerk") == clerk
    command("replace", "clerk", files / "poet")
    assert answer(http, "clerk") == poet
    command("remove", "clerk")
    assert complete(http, "clerk").status_code == 404


def test_every_answer_is_of_one_version_while_versions_change_under_load(http, command, files):
    def ask():
        answers = []
        while not done.is_set():
            answers.append(answer(http, "poet"))
        return answers

    versions = [answer(http, "poet")]
    done = threading.Event()
    with ThreadPoolExecutor(3) as pool:
        asking = [pool.submit(ask) for _ in range(3)]
        try:
            assert "is damaged" in command("replace", "chat", files / "cut" / "chat").output
            for folder in ("two", "one"):
                assert command("replace", "chat", files / folder / "chat").exit_code == 0
                versions.append(answer(http, "poet"))
        finally:
            done.set()
    assert versions[0] == versions[2] != versions[1]
    assert all(each in versions for future in asking for each in future.result())


def test_a_model_is_added_and_removed_and_one_on_demand_waits_for_its_request(http, command, files):
    assert re.search(r"embedder +unloaded, on demand", command(key="team-key").output)
    assert http.post("/v1/embeddings", json={"input": "a b"}).json()["usage"]["prompt_tokens"] == 4
    assert re.search(r"embedder +loaded, on demand +9\d.* MB +16 bits", command().output)
    assert "is served already" in command("add", files / "two" / "chat").output
    assert "is for generation" in command("replace", "chat", EMBEDDER).output
    assert command("add", files / "two" / "chat", "--name", "next", "--dtype", "int16").exit_code == 0
    assert answer(http, "next") != answer(http, "chat")
    command("remove", "next")
    assert complete(http, "next").status_code == 404


def test_only_the_admin_changes_models_and_not_even_it_runs_their_code(http, command, files):
    for key in ("team-key", "wrong"):
        assert "takes the server's admin key" in command("remove", "chat", key=key).output
    assert http.post("/admin/remove", json={"name": "chat"}, headers={"x-api-key": ""}).status_code == 401
    assert complete(http, str(files / "two" / "chat")).status_code == 404
    fields = {"name": "chat", "model": str(files / "own" / "chat")}
    for route, more in (("replace", {}), ("add", {"name": "own"}), ("replace", {"trust_remote_code": True})):
        reply = http.post(f"/admin/{route}", json=fields | more, headers={"x-api-key": "admin-key"})
        assert (reply.status_code, "trust_remote_code" in reply.text.lower()) == (400, True)
    assert not (files / "has run").exists()


def test_a_key_is_counted_by_name_and_held_to_its_limit(http, served):
    reply = complete(http, "poet", "trial-key", max_tokens=20, n=2)
    prompt_tokens = reply.json()["usage"]["prompt_tokens"]
    described = (
        f"key trial, model 'poet', tokens {prompt_tokens} in and 40 out, first token after \\d+ ms, finish length"
    )
    eventually(lambda: re.search(f"Request {reply.headers['x-request-id']}: .* 200 in .*{described}", served.log))
    refused = http.post("/generate", json={"prompt": "a"}, headers={"x-api-key": "trial-key"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert int(refused.headers["retry-after"]) > 1
    metrics = http.get("/metrics").text
    assert 'bentobelt_key_tokens_total{key="trial",kind="output",model="poet"} 40.0' in metrics
    assert 'bentobelt_key_requests_total{key="trial",model="poet",status="200"} 1.0' in metrics
    assert complete(http, "chat").status_code == 200
    assert "-key" not in served.log + metrics


def test_a_flood_on_a_runners_own_route_is_held_to_the_limit_and_shows_in_the_metrics(http):
    def embed(_):
        return http.post("/embed", json={"texts": ["a " * 99]}, headers={"x-api-key": "flood-key"}).status_code

    with ThreadPoolExecutor(30) as pool:
        assert sorted(pool.map(embed, range(30))) == [200] + [429] * 29
    for line in (
        'bentobelt_key_tokens_total{key="flood",kind="prompt",model="embedder"} 101.0',
        'bentobelt_prompt_tokens_total{method="embed",runner="embedder"}',
        'bentobelt_request_seconds_count{model="embedder",route="/embed"}',
    ):
        eventually(lambda line=line: line in http.get("/metrics").text)
    card = http.get("/v1/models/embedder").json()
    assert (card["location"], len(card["commit"]), card["digest"]) == (EMBEDDER, 40, None)
