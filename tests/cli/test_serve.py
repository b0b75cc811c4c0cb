import os

import httpx
import pytest

from tests.cli.commands import run

pytestmark = pytest.mark.slow


def test_a_busy_port_is_one_line(served, tiny):
    (line,) = run("serve", tiny, "--port", httpx.URL(served.url).port).stderr.splitlines()
    assert "is in use" in line


def test_a_port_that_is_no_number_is_one_line(tiny):
    (line,) = run("serve", tiny, env=os.environ | {"BENTOML_PORT": "three thousand"}).stderr.splitlines()
    assert "BENTOML_PORT must be a number" in line


def test_a_route_with_no_model_says_how_to_add_one(served):
    body, key = {"query": "a", "documents": ["b"]}, {"Authorization": "Bearer key"}
    reply = httpx.post(f"{served.url}/v1/rerank", json=body, headers=key)
    assert (reply.status_code, "extra_models" in reply.text) == (404, True)
