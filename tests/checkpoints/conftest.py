import time

import pytest
import transformers
from huggingface_hub import constants

from tests import tiny as models
from tests.checkpoints.hub import MAIN, Hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    served = Hub()
    served.folders[MAIN] = models.save(models.build("llama"), tmp_path / "main")
    # First, since this client is made on first use, and would keep the endpoint below for every later test.
    monkeypatch.setattr(transformers.utils.hub.hf_api(), "endpoint", served.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "ENDPOINT", served.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", served.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr("huggingface_hub.utils._http.time", type("Clock", (), vars(time) | {"sleep": lambda _: None}))
    yield served
    served.stop()
