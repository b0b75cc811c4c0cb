"""A device that finishes late: what is copied from it holds nonsense until the host has waited for it."""

from dataclasses import replace

import torch

from bentobelt.kernels import transfers
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.kernels.pytorch.sampling import TorchSampler
from bentobelt.models import devices
from bentobelt.models.loading import LoadedModel
from tests import tiny

ON_GPU = torch.cuda.is_available()


class LateDevice:
    """`log` has the forward passes and the waits, in order. On a GPU it only keeps that, and the lateness is real."""

    def __init__(self, monkeypatch, cache_tokens=4096):
        self.log = []
        self._copies = []
        late = self

        class Fence(transfers.Fence):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                self._copies = list(late._copies)

            def wait(self):
                super().wait()
                late.log.append("wait")
                for target, source in self._copies:
                    with torch.inference_mode():
                        target.copy_(source)
                late._copies = late._copies[len(self._copies) :]

        self.model = self._model(cache_tokens)
        self.serial = replace(self._model(cache_tokens), feed=None)
        monkeypatch.setattr(transfers, "Fence", Fence)
        if not ON_GPU:
            monkeypatch.setattr(transfers, "to_host", self._to_host)

    def _to_host(self, tensor):
        self._copies.append((torch.full_like(tensor, 77), tensor.clone()))
        return self._copies[-1][0]

    def _model(self, cache_tokens):
        device = torch.device("cuda" if ON_GPU else "cpu")
        capacity = Capacity(cache_tokens, context=min(512, cache_tokens), step_tokens=512, sequences=64)
        kernels = TorchKernels(torch.float32, capacity, device)
        decoder = tiny.tuned(tiny.build("llama"), kernels, capacity.context)
        forward = decoder.forward
        decoder.forward = lambda spans: self.log.append("forward") or forward(spans)
        feed = devices.checked_feed(kernels)
        return LoadedModel(decoder, TorchSampler(), capacity, tiny.VOCABULARY, [0], "tuned", device, feed)
