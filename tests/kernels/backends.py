"""Each backend by name. Triton's runs on a GPU if there is one, and else under its interpreter."""

import pytest
import torch

from bentobelt.kernels.reference.backend import ReferenceBackend

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
NAMES = ["reference", "cpu", pytest.param("triton", marks=pytest.mark.slow)]


def recorder():
    from bentobelt.kernels.cuda.graphs import Recorder
    from tests.kernels import fake_graphs

    return Recorder() if ON_GPU else fake_graphs.record


def backend_named(name, dtype=torch.float32, graphs=True):
    if name == "cpu":
        from bentobelt.kernels.cpu.backend import CpuBackend

        return CpuBackend(dtype, threads=2)
    if name == "triton":
        pytest.importorskip("triton")
        from bentobelt.kernels.cuda.backend import TritonBackend

        return TritonBackend(dtype, DEVICE, recorder() if graphs else None)
    return ReferenceBackend(dtype, DEVICE)
