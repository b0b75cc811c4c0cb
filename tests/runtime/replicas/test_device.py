import subprocess
import sys

import pytest
import torch

import bentobelt
from bentobelt.runtime.replicas.device import DeviceThread


def test_a_device_that_cannot_be_set_stops_the_start(monkeypatch):
    def refuse(device):
        raise RuntimeError("invalid device ordinal")

    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(bentobelt.StartupError, match="cuda:7: invalid device ordinal"):
        DeviceThread(torch.device("cuda:7"), 1)


FIRST_COSINES = """
import os, numpy, torch
from bentobelt.runtime.replicas.device import claim_device

for _ in range(60):  # one in twenty fails without the cure, on Intel's CPUs
    if not os.fork():
        claim_device(torch.device("cpu"), 2)
        angles = torch.arange(4096.0)
        os._exit(int(abs(angles.cos().numpy() - numpy.cos(numpy.arange(4096))).max() > 1e-6))
    assert os.wait()[1] == 0
"""


@pytest.mark.slow
def test_the_first_cosines_of_a_process_are_exact_on_every_thread():
    subprocess.run([sys.executable, "-c", FIRST_COSINES], check=True)
