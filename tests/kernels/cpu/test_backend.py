"""Tests named test_variant are run again for each other shape of the tile."""

import copy
import random

import pytest
import torch

from bentobelt.graph import ops
from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu.backend import CpuBackend
from bentobelt.kernels.cpu.buffers import Instruction, Rows
from bentobelt.kernels.cpu.workspace import Executable, Workspace
from bentobelt.kernels.interface import Capacity
from tests import tiny
from tests.kernels import attention_checks as checks
from tests.kernels import running

CAPACITY = Capacity(cache_tokens=2048, context=512, step_tokens=512, sequences=8)
DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int16
ATTENTION_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 5e-3, torch.int16: 5e-3}


def decoder(model, dtype, threads=2):
    return tiny.tuned(model, CpuBackend(dtype, threads), CAPACITY)


@pytest.fixture(scope="module")
def model():
    windows = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
    return tiny.build("qwen3", hidden_size=51, head_dim=40, num_attention_heads=6, attention_bias=True, **windows)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layer", checks.LAYERS)
def test_variant_attention_agrees_with_the_oracle(dtype, layer):
    checks.check_attend(CpuBackend(dtype, 2), ATTENTION_TOLERANCES[dtype], **checks.LAYERS[layer])


@pytest.mark.parametrize("dtype", DTYPES)
def test_variant_is_at_least_as_accurate_as_transformers(model, dtype):
    (text,) = tiny.texts(130)
    exact = tiny.reference(model, text)
    rounded = tiny.reference(copy.deepcopy(model).to(dtype if dtype.is_floating_point else torch.float16), text)
    (ours,) = tiny.chunked_logits(decoder(model, dtype), [text], 128)
    assert (ours - exact).abs().mean() <= max(2e-6, (rounded - exact).abs().mean())
    assert (ours - exact).abs().max() <= max(1e-4, 1.5 * (rounded - exact).abs().max())


@pytest.mark.parametrize("dtype", DTYPES)
def test_variant_gives_a_row_the_same_bits_in_any_batch_chunking_and_thread_count(model, dtype):
    texts = tiny.texts(150, 3, 64, 97, 20)
    chance = random.Random(0)
    alone = [tiny.chunked_logits(decoder(model, dtype, threads=1), [text], 512)[0] for text in texts]
    for chunk, threads in ((1, 2), (7, 3), (32, 2), (101, 5)):
        prompts = [chance.randint(1, len(text)) for text in texts]
        together = tiny.chunked_logits(decoder(model, dtype, threads), texts, chunk, prompts)
        assert all(map(torch.equal, alone, together))


def int16_products(rows, weight):
    """rows @ weight.T"""
    backend = CpuBackend(torch.int16, threads=2)
    return running.run_on_rows(backend, lambda x: ops.linear(x, "weight", len(weight)), rows, weight=weight)


def test_an_instruction_that_the_thread_pool_has_no_branch_for_is_an_error():
    with pytest.raises(NotImplementedError, match="code 99"):
        Executable(Workspace(threads=2), [Instruction(99, Rows(8), {})]).run(rows=3)


@pytest.mark.parametrize("depth", [1, 2, 3, 577, 28_672])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_variant_never_overflows_integer_sums_even_of_a_row_with_itself(depth, size):
    noise = torch.randn(4, depth, generator=torch.Generator().manual_seed(depth))
    spike = torch.eye(1, depth)
    ones = torch.ones(1, depth)
    rows = size * torch.cat([noise, noise.sign(), noise**5, noise + 1e4 * spike, ones, -ones, spike, -spike, 0 * ones])
    lengths = rows.double().norm(dim=1)
    error = (int16_products(rows, rows) - rows.double() @ rows.double().T).abs()
    # Each entry is off by at most half its row's scale, and the left rows are rounded twice.
    assert (error <= 1.5 * depth**0.5 / 32_767 * torch.outer(lengths, lengths)).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_variant_passes_on_what_is_not_finite_through_integers_to_its_own_sums_alone(bad):
    rows = torch.ones(3, 40)
    rows[1, 7] = bad
    assert int16_products(rows, rows).isfinite().tolist() == [[True, False, True], [False] * 3, [True, False, True]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16])
def test_stale_nan_in_a_reused_block_reaches_nobody(dtype):
    model = tiny.build("llama")
    model.model.embed_tokens.weight[2] = torch.nan
    reused = decoder(model, dtype)
    (text,) = tiny.texts(5)
    assert reused.forward([Span(0, [2] * 64, 0, [range(8)], 1)]).isnan().all()
    assert tiny.chunked_logits(reused, [text], 2)[0].isfinite().all()


def test_a_step_over_capacity_is_refused(model):
    with pytest.raises(ValueError, match="capacity"):
        decoder(model, torch.float32).forward([Span(0, [5] * 513, 0, [range(70)] * 2, 1)])
