"""A project that a release's `bentobelt init` wrote, upgraded as docs/deployment.md says, builds and serves."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from click.testing import CliRunner

from benchmarks import servers
from bentobelt.cli.main import main
from tests.names import EMBEDDER, RERANKER, SMOLLM

pytestmark = pytest.mark.slow

PROJECTS = sorted(Path(__file__).parent.glob("*/project"))


def upgraded_project(released, folder):
    result = CliRunner().invoke(main, ["init", str(folder / "new")])
    assert result.exit_code == 0, result.output
    project = shutil.copytree(released, folder / "project")
    for package in ("bentobelt", "adaptive_batching"):
        shutil.copytree(folder / "new" / package, project / package)
    return project


def build(project, home):
    """Returns the folder of the Bento's source."""
    command = [sys.executable, "-m", "bentoml", "build", "--version", "upgraded"]
    environment = os.environ | {"BENTOML_HOME": str(home), "PYTHONPATH": ""}
    done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return home / "bentos" / "bentobelt" / "upgraded" / "src"


@pytest.mark.parametrize("released", PROJECTS, ids=lambda path: path.parent.name)
def test_the_upgraded_project_builds_and_its_old_runners_answer(tmp_path, released):
    source = build(upgraded_project(released, tmp_path), tmp_path / "home")
    for old in (released / "service.py", released / "bentobelt.yaml", *released.glob("runners/*.py")):
        assert (source / old.relative_to(released)).read_bytes() == old.read_bytes()

    # The Bento's source comes first on the path, so that the checkout's `runners` cannot stand in for the old ones.
    with servers.bentoml(
        "bentobelt:upgraded",
        cwd=source,
        PYTHONPATH=source,
        BENTOML_HOME=tmp_path / "home",
        BENTOBELT_EXTRA_MODELS=f"{EMBEDDER},{RERANKER}",
    ) as server:

        def post(route, **body):
            return httpx.post(server.url + route, json=body, timeout=60).raise_for_status()

        question = "What is the capital of France?"
        options = {"max_tokens": 12, "temperature": 0}
        chat = post("/v1/chat/completions", model=SMOLLM, messages=[{"role": "user", "content": question}], **options)
        answer = chat.json()["choices"][0]["message"]["content"]
        assert "Paris" in answer
        assert post("/generate", prompt=question, **options).text == answer

        texts = ["a cat", "a bridge", "a kitten"]
        cat, bridge, kitten = (item["embedding"] for item in post("/v1/embeddings", input=texts).json()["data"])
        assert math.dist(cat, kitten) < math.dist(cat, bridge)

        ranking = post("/v1/rerank", query=question, documents=["Cats purr.", "Paris is the capital of France."])
        assert [result["index"] for result in ranking.json()["results"]] == [1, 0]
