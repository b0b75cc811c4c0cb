"""Tests named test_variant are run again for each other shape of the tile."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from adaptive_batching.tokens.cache.windows import first_block
from bentobelt.graph.nodes import KVCache
from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu import attention, kv
from bentobelt.kernels.cpu.backend import CpuBackend
from bentobelt.kernels.interface import AttentionOptions
from bentobelt.loading import backends
from bentobelt.loading.options import LoadOptions
from tests.kernels import attention_checks as checks
from tests.kernels import oracle

INT8 = replace(checks.CAPACITY, int8_cache=True)
CAPACITIES = pytest.mark.parametrize("capacity", [checks.CAPACITY, INT8], ids=["floats", "int8"])
DTYPES = (torch.float32, torch.int16)
LONG = replace(checks.CAPACITY, cache_tokens=8192, context=2048)
EVERY_OPTION = AttentionOptions(0.2, chunk_size=48, softcap=2.0, sinks=torch.linspace(-1, 2, 6))
PLAIN = AttentionOptions(0.2)
SHAPE = (6, 2, 40, 36)
ONE_HEAD = (1, 1, 64, 64)


def random_heads(length, shape, seed=0):
    """Queries, keys and values, with the strides that transformers gives them."""
    heads, kv_heads, key_dim, value_dim = shape
    chance = torch.Generator().manual_seed(seed)
    sizes = [(heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)]
    return [torch.randn(count, length, dim, generator=chance).transpose(0, 1) for count, dim in sizes]


def backend_for(shape, dtype=torch.float32, capacity=checks.CAPACITY, threads=1, window=0):
    """With one layer."""
    backend = CpuBackend(dtype, threads)
    backend.allocate([KVCache(*shape[1:], window)], replace(capacity, step_tokens=512))
    return backend


def span_for(backend, count, start, blocks):
    first = first_block(start, backend.cache.layout.windows[0], backend.block_size)
    return Span(0, [0] * count, start, [blocks[first:]], 0)


def attend(backend, sequences, chunk, options):
    """Each sequence's output, from steps that they all share, in interleaved blocks."""
    block_count = backend.cache.capacity.cache_tokens // backend.block_size
    pieces = [[] for _ in sequences]
    for start in range(0, max(len(queries) for queries, _, _ in sequences), chunk):
        parts = [[heads[start : start + chunk] for heads in sequence] for sequence in sequences]
        counts = [len(queries) for queries, _, _ in parts]
        tables = [range(index, block_count, len(sequences)) for index in range(len(sequences))]
        backend.begin([span_for(backend, count, start, table) for count, table in zip(counts, tables, strict=True)])
        out = backend.attend(0, *map(torch.cat, zip(*parts, strict=True)), options)
        for own, piece in zip(pieces, out.split(counts), strict=True):
            own.append(piece)
    return [torch.cat(own) for own in pieces]


@CAPACITIES
@pytest.mark.parametrize("options", checks.OPTIONS, ids=str)
@pytest.mark.parametrize("shape", checks.HEAD_SHAPES, ids=str)
def test_variant_attention_on_tensors_agrees_with_the_oracle(capacity, options, shape):
    if "sinks" in options:
        options = options | {"sinks": torch.linspace(-1, 2, shape[0])}
    sequences = [random_heads(67, shape), random_heads(5, shape, seed=1)]
    backend = backend_for(shape, capacity=capacity, threads=2, window=options.get("window", 0))
    others = {name: value for name, value in options.items() if name != "window"}
    found = attend(backend, sequences, 33, AttentionOptions(0.2, **others))
    for own, sequence in zip(found, sequences, strict=True):
        expected = oracle.attention(*map(checks.exact, sequence), 0.2, **options)
        np.testing.assert_allclose(own, expected, atol=0.05 if capacity.int8_cache else 1e-5, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "int8", "tolerance"),
    [(torch.float32, False, 1e-5), (torch.int16, False, 2e-3), (torch.int16, True, 0.06)],
)
@pytest.mark.parametrize(
    "options", [{}, {"window": 600}, {"chunk_size": 500}, {"softcap": 2.0, "sinks": True}], ids=str
)
def test_variant_is_right_and_bit_equal_across_the_edges_of_tiles(dtype, int8, tolerance, options):
    shape = (2, 1, 33, 35)
    if "sinks" in options:
        options = options | {"sinks": torch.tensor([-1.0, 6.0])}
    sequence = random_heads(2 * attention.POSITIONS + 77, shape)
    sequence[1][700] *= 3  # so that a later tile has the largest score
    others = AttentionOptions(0.2, **{name: value for name, value in options.items() if name != "window"})
    capacity = replace(LONG, int8_cache=int8)
    first, second = (
        attend(backend_for(shape, dtype, capacity, threads, options.get("window", 0)), [sequence], chunk, others)[0]
        for chunk, threads in ((256, 1), (37, 2))
    )
    assert first.equal(second)
    expected = oracle.attention(*map(checks.exact, sequence), 0.2, **options)
    np.testing.assert_allclose(first, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("sign", [1, -1])
def test_equal_weights_on_the_largest_values_overflow_nothing(sign):
    queries, keys, values = (torch.full((1100, 1, 64), 3e4 * sign) for _ in range(3))
    backend = backend_for(ONE_HEAD, torch.int16, LONG)
    torch.testing.assert_close(attend(backend, [(queries, keys, values)], 256, PLAIN)[0], values, rtol=1e-3, atol=0)


def test_a_cache_of_int16_gives_its_keys_back():
    sequence = random_heads(40, (2, 2, 33, 8))
    backend = backend_for((2, 2, 33, 8), torch.int16)
    attend(backend, [sequence], 40, PLAIN)
    keys = backend.cached_keys(0, range(64 // backend.block_size))
    torch.testing.assert_close(keys[:40], sequence[1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("layer", checks.LAYERS)
def test_variant_attention_on_an_int8_cache_agrees_with_the_oracle(layer):
    checks.check_attend(CpuBackend(torch.float32, 2), 0.04, capacity=INT8, **checks.LAYERS[layer])


@CAPACITIES
@pytest.mark.parametrize(("options", "window"), [(PLAIN, 0), (EVERY_OPTION, 37)], ids=["plain", "every option"])
def test_variant_gives_a_row_the_same_bits_in_any_batch_chunking_and_thread_count(capacity, options, window):
    sequences = [random_heads(length, SHAPE, seed=length) for length in (150, 3, 64, 97)]
    alone = [
        attend(backend_for(SHAPE, torch.bfloat16, capacity, 1, window), [each], 256, options)[0] for each in sequences
    ]
    for chunk, threads in ((1, 1), (7, 3), (32, 2), (53, 2)):
        together = attend(backend_for(SHAPE, torch.bfloat16, capacity, threads, window), sequences, chunk, options)
        assert all(map(torch.equal, alone, together))


@pytest.mark.parametrize(("dtype", "capacity"), [*((each, checks.CAPACITY) for each in DTYPES), (torch.float32, INT8)])
@pytest.mark.parametrize(("options", "window"), [(PLAIN, 0), (PLAIN, 170), (EVERY_OPTION, 37)], ids=str)
@pytest.mark.parametrize("frees_windows", [False, True])
def test_variant_gives_a_row_the_same_bits_when_it_attends_to_a_prefix_together_with_others(
    dtype, capacity, options, window, frees_windows
):
    backend = backend_for(SHAPE, dtype, replace(capacity, cache_tokens=2048, frees_windows=frees_windows), 1, window)
    size = backend.block_size
    fresh_blocks = iter(range(2048 // size))
    stem = [next(fresh_blocks) for _ in range(128 // size)]

    def run(spans, heads):
        backend.begin(spans)
        return backend.attend(0, *map(torch.cat, zip(*heads, strict=True)), options)

    run([span_for(backend, 128, 0, stem)], [random_heads(128, SHAPE)])
    spans = []
    for shared, own, rows in [(128, 0, 1), (96, 40, 2), (0, 70, 1), (128, 5, 3), (128, 90, 1), (64, 1, 1), (128, 9, 1)]:
        blocks = stem[: shared // size] + [next(fresh_blocks) for _ in range((own + rows) // size + 1)]
        if own:
            run([span_for(backend, own, shared, blocks)], [random_heads(own, SHAPE, seed=own)])
        spans.append(span_for(backend, rows, shared + own, blocks))
    heads = [random_heads(len(span.tokens), SHAPE, seed=span.start) for span in spans]
    alone = torch.cat([run([span], [own]) for span, own in zip(spans, heads, strict=True)])
    assert run(spans, heads).equal(alone)
    are_grouped = len(backend.step.attending.prefix_groups) < len(spans) - 1
    assert are_grouped != (frees_windows and window == 37)  # their prefix is then behind the window


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shared", [attention.POSITIONS, attention.POSITIONS + 96, 2 * attention.POSITIONS - 32])
def test_variant_a_shared_prefix_may_end_anywhere_in_a_tile(dtype, shared):
    backend = backend_for(SHAPE, dtype, LONG)
    fresh_blocks = iter(range(LONG.cache_tokens // backend.block_size))

    def run(parts):
        backend.begin([span_for(backend, *part) for part in parts])
        heads = [random_heads(rows, SHAPE, seed=start) for rows, start, _ in parts]
        return backend.attend(0, *map(torch.cat, zip(*heads, strict=True)), PLAIN)

    stem = [next(fresh_blocks) for _ in range(shared // backend.block_size)]
    for start in range(0, shared, 32):
        run([(32, start, stem)])
    parts = []
    for own, rows in [(0, 1), (31, 2), (500, 1), (5, 3), (90, 1)]:
        blocks = stem + [next(fresh_blocks) for _ in range((own + rows) // backend.block_size + 1)]
        if own:
            run([(own, shared, blocks)])
        parts.append((rows, shared + own, blocks))
    alone = torch.cat([run([part]) for part in parts])
    assert run(parts).equal(alone)
    assert len(backend.step.attending.prefix_groups) < len(parts)


@CAPACITIES
def test_variant_lets_no_stale_bytes_in_a_reused_block_reach_anybody(capacity):
    sequence = random_heads(70, SHAPE)
    fresh, used = (backend_for(SHAPE, torch.bfloat16, capacity, window=37) for _ in range(2))
    used.cache.memory.fill_(0xFF)  # NaN in every kind of float
    assert attend(used, [sequence], 9, EVERY_OPTION)[0].equal(attend(fresh, [sequence], 9, EVERY_OPTION)[0])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("part", [1, 2], ids=["key", "value"])
def test_an_int8_cache_passes_on_what_is_not_finite_to_the_rows_that_see_it(bad, part):
    sequence = random_heads(6, (1, 1, 64, 64))
    sequence[part][3, 0, 17] = bad
    (out,) = attend(backend_for(ONE_HEAD, capacity=INT8, window=2), [sequence], 6, PLAIN)
    assert out.isfinite().all(2).flatten().tolist() == [True, True, True, False, False, True]


def test_an_int8_cache_keeps_heads_of_zeros():
    zeros = [torch.zeros(4, 1, 64)] * 3
    assert attend(backend_for(ONE_HEAD, capacity=INT8), [zeros], 4, AttentionOptions(0.2))[0].equal(zeros[0])


def test_an_outlier_in_every_key_leaves_an_int8_cache_its_other_dims():
    queries, keys, values = random_heads(40, (1, 1, 64, 64))
    queries[..., 5] = 0
    keys[..., 5] = 200  # with this as its scale, most of a key would round to zero
    (out,) = attend(backend_for(ONE_HEAD, capacity=INT8), [(queries, keys, values)], 40, AttentionOptions(0.125))
    expected = oracle.attention(*map(checks.exact, (queries, keys, values)), 0.125)
    assert np.abs(checks.exact(out) - expected).mean() < 0.025


@CAPACITIES
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_loader_knows_what_a_cache_takes(capacity, dtype):
    options = LoadOptions(cache_dtype="int8" if capacity.int8_cache else "auto")
    expected = backends.cache_size([KVCache(3, 40, 10)], dtype, options).token_bytes * capacity.cache_tokens
    assert backend_for((3, 3, 40, 10), dtype, capacity).cache.memory.nbytes == expected + kv.SPARE_BYTES


def test_tensors_that_do_not_fit_their_cache_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        attend(backend_for((2, 2, 24, 24)), [random_heads(4, (2, 2, 24, 10))], 4, PLAIN)
