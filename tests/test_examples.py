import re
import sys
import types

import cloudpickle
import httpx
import pytest

from benchmarks import servers
from tests.serving.probing import EVENTS, events

pytestmark = pytest.mark.slow


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", (servers.ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", ["docs/runnables.md", "docs/services.md", "docs/offline.md"])
def test_the_manuals_examples_run(page, monkeypatch):
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    cloudpickle.register_pickle_by_value(module)  # as a script's __main__ is
    assert examples(page)
    for example in examples(page):
        exec(example, vars(module))


def test_the_readmes_client_streams_an_answer(server, capsys):
    exec(examples("README.md")[0].replace("http://127.0.0.1:3000", server.url), {})
    assert capsys.readouterr().out.strip()


def test_the_examples_of_requests_run(server):
    names = {}
    for example in examples("docs/api.md") + examples("docs/conversations.md"):
        exec(example.replace("http://127.0.0.1:3000", server.url), names)
    assert isinstance(names["reply"].choices[0].message.parsed.is_capital, bool)
    assert names["call"].function.name == "weather"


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
