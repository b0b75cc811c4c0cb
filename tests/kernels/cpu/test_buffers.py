import pytest
import torch

from bentobelt.graph import ops
from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu.backend import CpuBackend
from tests import tiny
from tests.kernels import running

ROWS = 5
WIDTH = 41  # odd, so the last pair of a row in 16 bits is half padding


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_variant_lets_nothing_that_a_buffer_held_before_into_a_sum(dtype):
    def function(x):
        return ops.add(x, ops.linear(ops.linear(x, "first", WIDTH), "second", WIDTH))

    backend = CpuBackend(dtype, 2)
    first, second = noise(2, WIDTH, WIDTH, seed=1)
    decoder = running.decoder_of(backend, function, noise(ROWS, WIDTH, seed=0), first=first, second=second)
    spans = [Span(0, range(ROWS), 0, [range(8)], ROWS)]
    expected = decoder.forward(spans).clone()
    for buffer in backend._workspace._buffers.values():
        buffer.view(torch.uint8).fill_(0xFF)  # NaN in every kind of float
    assert decoder.forward(spans).equal(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_a_deep_model_needs_no_more_buffers_than_a_shallow_one(dtype):
    counts = []
    for layers in (2, 8):
        backend = CpuBackend(dtype, 1)
        decoder = tiny.tuned(tiny.build("llama", num_hidden_layers=layers), backend, running.CAPACITY)
        tiny.chunked_logits(decoder, tiny.texts(3), 3)
        counts.append(len(backend._workspace._buffers))
    assert counts[0] == counts[1] <= 8


def test_a_product_of_more_rows_than_run_at_once_is_whole():
    backend = CpuBackend(torch.int16, 2)
    matrix = backend.matrix(noise(20, WIDTH, seed=0))
    x = noise(5000, WIDTH, seed=1)
    pieces = [backend.multiply(piece, matrix) for piece in x.split(700)]
    assert backend.multiply(x, matrix).equal(torch.cat(pieces))
