"""A device that finishes late: what is copied from it holds nonsense until the host has waited for it."""

from dataclasses import replace

import torch

from bentobelt.kernels import transfers
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.sampling import TorchSampler
from bentobelt.loading import backends
from bentobelt.loading.loader import LoadedModel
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
        kernels = ReferenceBackend(torch.float32, device)
        decoder = tiny.tuned(tiny.build("llama"), kernels, capacity)
        forward = decoder.forward
        decoder.forward = lambda spans: self.log.append("forward") or forward(spans)
        feed = backends.checked_feed(kernels, decoder)
        return LoadedModel(decoder, TorchSampler(), capacity, tiny.VOCABULARY, [0], "tuned", device, feed)
