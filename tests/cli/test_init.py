import os
import shutil
import tomllib

import httpx
import pytest
import yaml

from benchmarks import servers
from tests import adapting, tiny
from tests.cli.commands import run
from tests.names import EMBEDDER, WHISPER

pytestmark = pytest.mark.slow


def test_a_projects_bentofile_lists_what_speech_and_images_need(tmp_path):
    assert run("init", tmp_path, "--model", WHISPER).returncode == 0
    extras = tomllib.loads((servers.ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    listed = yaml.safe_load((tmp_path / "bentofile.yaml").read_text())["python"]["packages"]
    assert {*extras["audio"], *extras["images"]} <= set(listed)


def test_a_project_carries_every_model_and_adapter_of_the_settings_and_no_key(tmp_path):
    own = tmp_path / "own"
    first, second = (tiny.save(tiny.build("llama"), own / each / "model") for each in "ab")
    adapting.adapted(tiny.build("llama"), own / "lora")
    (own / "chat.jinja").write_text(tiny.CHATML)
    extra = [EMBEDDER, {"model": str(second), "name": "second", "chat_template": "chat.jinja", "on_demand": True}]
    settings = {"model": str(first), "draft_model": str(second), "adapters": {"tuned": "lora"}, "extra_models": extra}
    (own / "bentobelt.yaml").write_text(yaml.safe_dump(settings | {"api_keys": ["a-secret"]}))
    done = run("init", tmp_path / "project", "--carry", cwd=own)
    assert done.returncode == 0, done.stderr
    shutil.rmtree(own)
    with servers.bentoml(cwd=tmp_path / "project", HF_HOME=tmp_path / "empty", HF_HUB_OFFLINE=1) as server:
        for name in ("model", "tuned", "second"):
            body = {"model": name, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
            httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=120).raise_for_status()
        httpx.post(f"{server.url}/v1/embeddings", json={"model": EMBEDDER, "input": "a"}).raise_for_status()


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
    assert (source / "bentobelt/serving/live/index.html").exists()
    with servers.bentoml(
        "bentobelt:one", cwd=tmp_path, BENTOML_HOME=home, HF_HOME=tmp_path / "empty", HF_HUB_OFFLINE=1
    ) as server:
        reply = httpx.post(f"{server.url}/v1/embeddings", json={"model": EMBEDDER, "input": "a"})
    assert len(reply.json()["data"][0]["embedding"]) == 384
