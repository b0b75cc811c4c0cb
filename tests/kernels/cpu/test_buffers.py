import pytest
import torch
from torch.nn import functional

from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu import buffers
from bentobelt.kernels.cpu.backend import CpuKernels
from bentobelt.kernels.interface import Capacity
from tests import tiny

CAPACITY = Capacity(cache_tokens=64, context=64, step_tokens=64, sequences=1)
ROWS = 5
WIDTH = 41  # odd, so the last pair of a narrowed row is half padding
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.1, torch.int16: 1e-2}


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def run(kernels, forward):
    return kernels.compile(lambda: kernels.logit_rows(forward()))([Span(0, range(ROWS), 0, range(8), ROWS)]).clone()


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_variant_keeps_two_norms_and_two_products_of_one_width_alive_at_once(dtype):
    x = noise(ROWS, WIDTH, seed=0)
    first, second = noise(2, WIDTH, seed=1)
    weight = noise(WIDTH, WIDTH, seed=2) * WIDTH**-0.5
    kernels = CpuKernels(dtype, CAPACITY, 2)
    table = kernels.matrix(x)
    matrix = kernels.matrix(weight)

    def forward():
        rows = kernels.embed(table)
        first_norm = kernels.norm(rows, kernels.vector(first), 1e-5)
        second_norm = kernels.norm(rows, kernels.vector(second), 1e-5)
        first_product = kernels.linear(first_norm, matrix)
        second_product = kernels.linear(second_norm, matrix)
        return kernels.linear(first_product, matrix, add_to=second_product)

    normed = functional.rms_norm(x, [WIDTH], eps=1e-5)
    expected = (normed * first) @ weight.T @ weight.T + (normed * second) @ weight.T
    torch.testing.assert_close(run(kernels, forward), expected, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_variant_lets_nothing_that_a_buffer_held_before_into_a_sum(dtype):
    def product(stale):
        kernels = CpuKernels(dtype, CAPACITY, 2)
        table = kernels.matrix(noise(ROWS, WIDTH, seed=0))
        matrix = kernels.matrix(noise(WIDTH, WIDTH, seed=1))
        spoiler = kernels.matrix(torch.full((WIDTH + 1, WIDTH), stale))

        def forward():
            rows = kernels.embed(table)
            spoiled = [kernels.linear(rows, spoiler) for _ in range(4)]
            for each in spoiled:  # all are alive until here, and then their buffers are free
                kernels.logit_rows(each)
            return kernels.linear(rows, matrix, add_to=kernels.linear(rows, matrix))

        return run(kernels, forward)

    assert torch.equal(product(stale=torch.nan), product(stale=0.0))


def test_reading_a_value_after_it_was_added_to_is_refused():
    kernels = CpuKernels(torch.float32, CAPACITY, 1)
    matrix = kernels.matrix(noise(WIDTH, WIDTH, seed=0))

    def forward():
        rows = kernels.embed(matrix)
        kernels.linear(kernels.embed(matrix), matrix, add_to=rows)
        return rows

    with pytest.raises(ValueError, match="overwritten"):
        run(kernels, forward)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_a_deep_model_needs_no_more_buffers_than_a_shallow_one(dtype, monkeypatch):
    assign = buffers.assign
    counts = []

    def counting(*arguments):
        assigned = assign(*arguments)
        counts.append(len({buffer.data_ptr() for buffer in assigned.values()}))
        return assigned

    monkeypatch.setattr(buffers, "assign", counting)
    for layers in (2, 8):
        tiny.tuned(tiny.build("llama", num_hidden_layers=layers), CpuKernels(dtype, CAPACITY, 1), CAPACITY.context)
    assert counts[0] == counts[1] <= 8
