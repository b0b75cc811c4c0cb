import pytest
import torch

import bentobelt
from bentobelt.runtime.device import DeviceThread


def test_a_device_that_cannot_be_set_stops_the_start(monkeypatch):
    def refuse(device):
        raise RuntimeError("invalid device ordinal")

    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(bentobelt.StartupError, match="cuda:7: invalid device ordinal"):
        DeviceThread(torch.device("cuda:7"), 1)
