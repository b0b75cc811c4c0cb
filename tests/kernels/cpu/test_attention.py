"""Tests named test_variant are run again for each other shape of the tile."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu import kv
from bentobelt.kernels.cpu.backend import CpuKernels
from bentobelt.kernels.cpu.paged import CpuAttention
from bentobelt.kernels.pytorch.backend import AttentionOptions
from tests.kernels import attention_checks as checks
from tests.kernels import oracle

INT8 = replace(checks.CAPACITY, int8_cache=True)
CAPACITIES = pytest.mark.parametrize("capacity", [checks.CAPACITY, INT8], ids=["floats", "int8"])
EVERY_OPTION = AttentionOptions(0.2, window=37, segment=48, softcap=2.0, sinks=torch.linspace(-1, 2, 6))


def random_heads(length, shape, seed=0):
    """Queries, keys and values, with the strides that transformers gives them."""
    heads, kv_heads, key_dim, value_dim = shape
    chance = torch.Generator().manual_seed(seed)
    sizes = [(heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)]
    return [torch.randn(count, length, dim, generator=chance).transpose(0, 1) for count, dim in sizes]


def attend(kernels, sequences, chunk, options, cache=None):
    """Each sequence's output, from steps that they all share, in interleaved blocks."""
    _, keys, values = sequences[0]
    cache = cache or kernels.cache(*keys.shape[1:], values.shape[2])
    block_count = checks.CAPACITY.cache_tokens // kernels.block_size
    pieces = [[] for _ in sequences]
    for start in range(0, max(len(queries) for queries, _, _ in sequences), chunk):
        parts = [[heads[start : start + chunk] for heads in sequence] for sequence in sequences]
        counts = [len(queries) for queries, _, _ in parts]
        tables = [range(index, block_count, len(sequences)) for index in range(len(sequences))]
        kernels.begin([Span(0, [0] * count, start, table, 0) for count, table in zip(counts, tables, strict=True)])
        queries, keys, values = map(torch.cat, zip(*parts, strict=True))
        kernels.store(keys, values, cache)
        for own, piece in zip(pieces, kernels.paged_attention(queries, cache, options).split(counts), strict=True):
            own.append(piece)
    return [torch.cat(own) for own in pieces]


@CAPACITIES
@pytest.mark.parametrize("options", checks.OPTIONS, ids=str)
@pytest.mark.parametrize("shape", checks.HEAD_SHAPES, ids=str)
def test_variant_attention_on_tensors_agrees_with_the_oracle(capacity, options, shape):
    if "sinks" in options:
        options = options | {"sinks": torch.linspace(-1, 2, shape[0])}
    sequences = [random_heads(67, shape), random_heads(5, shape, seed=1)]
    found = attend(CpuAttention(torch.float32, capacity, 2), sequences, 33, AttentionOptions(0.2, **options))
    for own, sequence in zip(found, sequences, strict=True):
        expected = oracle.attention(*map(checks.exact, sequence), 0.2, **options)
        np.testing.assert_allclose(own, expected, atol=0.05 if capacity.int8_cache else 1e-5, rtol=0)


@pytest.mark.parametrize("layer", checks.LAYERS)
def test_variant_attention_on_an_int8_cache_agrees_with_the_oracle(layer):
    checks.check_attend(CpuKernels(torch.float32, INT8, 2), 0.04, **checks.LAYERS[layer])


@CAPACITIES
@pytest.mark.parametrize("options", [AttentionOptions(0.2), EVERY_OPTION], ids=["plain", "every option"])
def test_variant_gives_a_row_the_same_bits_in_any_batch_chunking_and_thread_count(capacity, options):
    sequences = [random_heads(length, (6, 2, 40, 36), seed=length) for length in (150, 3, 64, 97)]
    alone = [attend(CpuAttention(torch.bfloat16, capacity, 1), [each], 256, options)[0] for each in sequences]
    for chunk, threads in ((1, 1), (7, 3), (32, 2), (53, 2)):
        together = attend(CpuAttention(torch.bfloat16, capacity, threads), sequences, chunk, options)
        assert all(map(torch.equal, alone, together))


@pytest.mark.parametrize(
    ("dtype", "capacity"), [*((each, checks.CAPACITY) for each in kv.KINDS), (torch.float32, INT8)]
)
@pytest.mark.parametrize("options", [AttentionOptions(0.2), AttentionOptions(0.2, window=170), EVERY_OPTION], ids=str)
def test_variant_gives_a_row_the_same_bits_when_it_attends_to_a_prefix_together_with_others(dtype, capacity, options):
    kernels = CpuAttention(dtype, replace(capacity, cache_tokens=2048), 1)
    size = kernels.block_size
    cache = kernels.cache(2, 40, 36)
    fresh_blocks = iter(range(2048 // size))
    stem = [next(fresh_blocks) for _ in range(128 // size)]

    def run(spans, heads):
        kernels.begin(spans)
        queries, keys, values = map(torch.cat, zip(*heads, strict=True))
        kernels.store(keys, values, cache)
        return kernels.paged_attention(queries, cache, options)

    run([Span(0, [0] * 128, 0, stem, 0)], [random_heads(128, (6, 2, 40, 36))])
    spans = []
    for shared, own, rows in [(128, 0, 1), (96, 40, 2), (0, 70, 1), (128, 5, 3), (128, 90, 1), (64, 1, 1), (128, 9, 1)]:
        blocks = stem[: shared // size] + [next(fresh_blocks) for _ in range((own + rows) // size + 1)]
        if own:
            run([Span(0, [0] * own, shared, blocks, 0)], [random_heads(own, (6, 2, 40, 36), seed=own)])
        spans.append(Span(0, [0] * rows, shared + own, blocks, 0))
    heads = [random_heads(len(span.tokens), (6, 2, 40, 36), seed=span.start) for span in spans]
    alone = torch.cat([run([span], [own]) for span, own in zip(spans, heads, strict=True)])
    assert run(spans, heads).equal(alone)
    assert len(kernels._step._attending.cohorts) < len(spans) - 1


@CAPACITIES
def test_variant_lets_no_stale_bytes_in_a_reused_block_reach_anybody(capacity):
    sequence = random_heads(70, (6, 2, 40, 36))
    kernels = CpuAttention(torch.bfloat16, capacity, 1)
    used = kernels.cache(2, 40, 36)
    used.fields["keys"].fill_(0xFF)  # NaN in every kind of float
    used.fields["values"].fill_(0xFF)
    assert attend(kernels, [sequence], 9, EVERY_OPTION, used)[0].equal(attend(kernels, [sequence], 9, EVERY_OPTION)[0])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_an_int8_cache_passes_on_what_is_not_finite_to_the_rows_that_see_it(bad, part):
    sequence = random_heads(6, (1, 1, 64, 64))
    sequence[part][3, 0, 17] = bad
    (out,) = attend(CpuAttention(torch.float32, INT8, 1), [sequence], 6, AttentionOptions(0.2, window=2))
    assert out.isfinite().all(2).flatten().tolist() == [True, True, True, False, False, True]


def test_an_int8_cache_keeps_heads_of_zeros():
    zeros = [torch.zeros(4, 1, 64)] * 3
    assert attend(CpuAttention(torch.float32, INT8, 1), [zeros], 4, AttentionOptions(0.2))[0].equal(zeros[0])


def test_an_outlier_in_every_key_leaves_an_int8_cache_its_other_dims():
    queries, keys, values = random_heads(40, (1, 1, 64, 64))
    queries[..., 5] = 0
    keys[..., 5] = 200  # with this as its scale, most of a key would round to zero
    (out,) = attend(CpuAttention(torch.float32, INT8, 1), [(queries, keys, values)], 40, AttentionOptions(0.125))
    expected = oracle.attention(*map(checks.exact, (queries, keys, values)), 0.125)
    assert np.abs(checks.exact(out) - expected).mean() < 0.025


@CAPACITIES
@pytest.mark.parametrize("dtype", kv.KINDS)
def test_token_bytes_are_what_a_cache_takes(capacity, dtype):
    cache = CpuAttention(dtype, capacity, 1).cache(3, 40, 10)
    assert cache.token_bytes * capacity.cache_tokens == cache.fields["keys"].nbytes + cache.fields["values"].nbytes


def test_tensors_that_do_not_fit_their_cache_are_refused():
    kernels = CpuAttention(torch.float32, checks.CAPACITY, 1)
    with pytest.raises(ValueError, match="do not fit"):
        attend(kernels, [random_heads(4, (2, 2, 24, 10))], 4, AttentionOptions(0.2), kernels.cache(2, 24, 24))
