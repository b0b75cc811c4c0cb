import gc
import os
import sys

import pytest

from bentobelt import machine

machine.shorten_openmp_waits()  # or they would spin on the core of the other test process
os.environ |= {"BENTOML_DO_NOT_TRACK": "True", "TRITON_INTERPRET": "1" if not os.path.exists("/dev/nvidiactl") else "0"}
for name in [name for name in os.environ if name.startswith("BENTOBELT_") and name != "BENTOBELT_CPU_VARIANT"]:
    del os.environ[name]
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # read as Ray is imported, this keeps it on loopback


@pytest.hookimpl(tryfirst=True)  # before `-m` selects by marks
def pytest_collection_modifyitems(items):
    for item in items:
        if {"server", "client"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def exact_vector_functions():
    """As `claim_device` sees to, for the tests that run a model or its reference without a runner."""
    import torch

    torch.ones(1).sqrt()


@pytest.fixture(scope="module", autouse=True)
def seldom_collected(request):
    """Closing a runner collects all garbage, which takes half a second beside what the tests import.

    Only the runtime's own tests depend on that. For the others, it is done at every tenth close, and at a file's end.
    """
    group = sys.modules.get("bentobelt.runtime.registry.group")  # a machine with only a GPU's packages cannot import it
    if group is None or request.path.is_relative_to(request.config.rootpath / "tests/runtime"):
        yield
        return
    closes = 0

    def count_close():
        nonlocal closes
        closes = (closes + 1) % 10
        if not closes:
            gc.collect()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "collect_garbage", count_close)
        yield
    if closes:
        gc.collect()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a random Llama and a small byte-level tokenizer."""
    from tests import tiny as models

    return models.save(models.build("llama"), tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def llm(tiny):
    import bentobelt

    with bentobelt.LLM(tiny) as loaded:
        yield loaded


@pytest.fixture(scope="session")
def server():
    """`bentoml serve` on the repository, as the README has it, with one model of each kind."""
    from benchmarks import servers
    from tests.names import EXTRA_MODELS

    with servers.bentoml(BENTOBELT_EXTRA_MODELS=",".join(EXTRA_MODELS)) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    import openai

    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
