import json
import re
import sys
import types

import cloudpickle
import httpx
import pytest
import torch
from starlette.testclient import TestClient

import bentobelt
from benchmarks import servers
from tests.serving.probing import EVENTS, events

pytestmark = pytest.mark.slow


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (servers.ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def run_page(monkeypatch):
    """Runs a page's examples in order, and gives each name as the first example to set it left it."""
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    cloudpickle.register_pickle_by_value(module)  # as a script's __main__ is

    def run(page):
        first = {}
        for example in examples(page):
            exec(example, vars(module))
            first = vars(module) | first
        return types.SimpleNamespace(**first), module

    return run


def test_the_runnables_of_the_manual_answer_as_it_says(run_page):
    first, last = run_page("docs/runnables.md")
    with TestClient(first.Service.to_asgi()) as client:
        assert client.post("/shout", json={"texts": ["hello"]}).json() == ["HELLO"]
        assert [text for _, text in events(client.post("/stream", json={"prompt": "a b"}, headers=EVENTS))] == [
            "A ",
            "B ",
        ]
    with TestClient(last.Service.to_asgi()) as client:
        *lines, (_, timings) = events(client.post("/headline", json={"topics": ["rain", "sun"]}, headers=EVENTS))
    assert ([text for _, text in lines], list(timings)) == (["RAIN", "SUN"], ["Shouter.shout"])
    with bentobelt.Runner(first.Inverter) as inverter:
        assert inverter.invert.run([2, 4]) == [0.5, 0.25]
        with pytest.raises(bentobelt.InvalidRequest, match=r"numbers\.1: it is zero"):
            inverter.invert.run([2, 0])
    with bentobelt.Runner(first.Tagger) as tagger:
        assert tagger.tag.run("Oslo is far") == [True, False, False]


@pytest.mark.parametrize(
    ("service", "route", "body", "answer"),
    [("Lengths", "/measure", {"texts": ["hello", ""]}, "[5,0]"), ("Speller", "/spell", {"word": "abc"}, "abc")],
)
def test_the_services_of_the_manual_answer_as_it_says(tmp_path, service, route, body, answer):
    (tmp_path / "lengths.py").write_text("\n".join(examples("docs/services.md")[:2]))
    with servers.bentoml(f"lengths:{service}", cwd=tmp_path) as server:
        assert httpx.post(server.url + route, json=body).text.replace(" ", "") == answer


def test_the_accelerated_module_of_the_manual_computes_what_it_did(run_page):
    names, _ = run_page("docs/services.md")
    assert names.report.replaced == ("1",)
    linear, x = names.model[1], torch.randn(3, 64)
    torch.testing.assert_close(linear(x), x @ linear.weight.T + linear.bias, atol=0.02, rtol=0)


def test_the_offline_example_prints_its_answers(run_page, capsys):
    run_page("docs/offline.md")
    printed = capsys.readouterr().out
    assert printed.startswith(" Paris")
    assert printed.split()[-1] in ("happy", "sad")


def test_the_readmes_client_streams_an_answer(server, capsys):
    exec(examples("README.md")[0].replace("http://127.0.0.1:3000", server.url), {})
    assert len(capsys.readouterr().out.split()) > 5


def test_the_examples_of_requests_run(server):
    names = {}
    for example in examples("docs/api.md") + examples("docs/conversations.md"):
        exec(example.replace("http://127.0.0.1:3000", server.url), names)
    assert isinstance(names["reply"].choices[0].message.parsed.is_capital, bool)
    assert names["call"].function.name == "weather"
    assert json.loads(names["call"].function.arguments)["city"] in ("Rome", "Oslo")


def test_the_pipeline_embeds_reranks_and_streams_an_answer():
    documents = ["The key is under the blue pot.", "Rain is due on Monday.", "The bus leaves at nine."]
    with servers.bentoml("examples.answer:Service") as server:
        reply = httpx.post(
            f"{server.url}/answer",
            json={"question": "Where is the key?", "documents": documents},
            headers=EVENTS,
            timeout=120,
        )
    *texts, (_, timings) = events(reply)
    assert "pot" in "".join(text for _, text in texts)
    assert list(timings) == ["Embedding.embed", "Reranking.score", "TextGeneration.generate"]
