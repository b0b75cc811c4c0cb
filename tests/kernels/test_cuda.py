"""On a GPU if there is one, and else under Triton's interpreter, which has no bfloat16."""

import gc
import re
import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch

from bentobelt.graph import ops
from bentobelt.hf import tiny_model
from bentobelt.hf.paged import PagedDecoder, declared_caches
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.matrices import QuantizedPart
from bentobelt.kernels.reference.sampling import TorchSampler
from bentobelt.loading import backends, probe
from bentobelt.loading.rounding import rounded
from bentobelt.lowrank import Update
from tests import tiny
from tests.cases import sampled
from tests.kernels import attention_checks as checks
from tests.kernels import product_checks, running
from tests.kernels.attention_checks import CAPACITY
from tests.kernels.backends import DEVICE, ON_GPU, backend_named, recorder

pytest.importorskip("triton")
from bentobelt.kernels.cuda import attending, products
from bentobelt.kernels.cuda.backend import TritonBackend
from bentobelt.kernels.cuda.card import Card
from bentobelt.kernels.cuda.sampling import TritonSampler
from tests.kernels import fake_graphs

TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}
if ON_GPU:
    TOLERANCES[torch.bfloat16] = 8e-2

# Rows that pad a graph hold whatever was in memory, and the interpreter warns of what becomes of it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
only_faked = pytest.mark.skipif(ON_GPU, reason="a real graph with this fault could read freed memory")


def on_tiny_mistral():
    config = tiny.build("mistral", sliding_window=4096, num_attention_heads=2, num_key_value_heads=1).config
    return partial(backends.on_random_weights, tiny_model.program(config))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("options", checks.OPTIONS)
@pytest.mark.parametrize("shape", checks.HEAD_SHAPES)
def test_paged_attention_agrees_with_the_oracle(dtype, options, shape):
    checks.check_paged_attention(TritonBackend(dtype, DEVICE), TOLERANCES[dtype], options, shape)


@pytest.mark.slow
@pytest.mark.parametrize("options", checks.OPTIONS)
def test_attention_that_is_split_along_the_context_agrees_with_the_oracle(options):
    kernels = TritonBackend(torch.float32, DEVICE)
    kernels.card = Card(80, processors=6)  # which gives three segments
    checks.check_paged_attention(kernels, 1e-4, options, checks.HEAD_SHAPES[1])


@pytest.mark.slow
def test_among_many_streams_a_long_context_is_split_and_the_short_ones_are_not(monkeypatch):
    assert attending.splits_for(Card(90, 132), programs=17 * 8, rows=17, context=32768) == (8, 1024)
    monkeypatch.setattr(attending, "LONG_SHARE", 48)
    launched = []
    monkeypatch.setattr(attending, "splits_for", lambda *a, f=attending.splits_for: launched.append(f(*a)) or f(*a))
    kernels = TritonBackend(torch.float16, DEVICE)
    kernels.card = Card(80, processors=1)
    checks.check_paged_attention(kernels, 1e-2, checks.OPTIONS[3], checks.HEAD_SHAPES[1])
    assert set(launched) == {(8, 48)}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_a_cache_of_8_bits_is_not_spoiled_by_a_keys_outliers(backend):
    """Queries are small in the dim in which all keys are large, as in real models."""
    qkv = torch.randn(30, 3, 64, generator=torch.Generator().manual_seed(0))
    qkv[:, 0, 5] = 0
    qkv[:, 1, 5] += 150

    def attended(int8_cache):
        kernels = backend_named(backend, torch.float32 if backend == "reference" else torch.float16, graphs=False)
        capacity = replace(running.CAPACITY, cache_tokens=128, int8_cache=int8_cache)
        layer = lambda x: ops.attend(*ops.split(x, [64] * 3), head_dim=64)  # noqa: E731
        return running.run_on_rows(kernels, layer, qkv.flatten(1), capacity=capacity)

    expected = attended(int8_cache=False)
    assert (attended(int8_cache=True) - expected).norm() < 0.08 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("kind", product_checks.KINDS)
def test_many_rows_share_a_kernels_dequantization(kind, monkeypatch):
    kernels = products.TritonProducts(torch.float16, DEVICE)
    weight = product_checks.quantized(70, **product_checks.KINDS[kind])
    matrix = kernels.matrix(weight)
    monkeypatch.delattr(QuantizedPart, "dequantize")
    monkeypatch.setattr("bentobelt.kernels.reference.products.WIDENED_WEIGHTS", 33 * weight.shape[1])
    x = torch.randn(products.MAX_QUANTIZED_ROWS + 1, weight.shape[1]).half()
    found = kernels.linear(x.to(DEVICE), matrix).float().cpu()
    torch.testing.assert_close(found, x.float() @ weight.dequantize().T, atol=2e-2, rtol=1e-2)


@pytest.mark.parametrize("with_top_k", [False, True])
def test_the_search_for_cut_offs_keeps_what_a_sort_does(with_top_k):
    logits = 3 * torch.randn(5, 1500, generator=torch.Generator().manual_seed(0)).round(decimals=1)  # with ties
    logits[4, 9:] = -torch.inf
    weights = (logits - logits.amax(1, keepdim=True)).exp().to(DEVICE)
    top_k = torch.tensor([[0], [300], [1], [2000], [20]], device=DEVICE) if with_top_k else None
    top_p = torch.tensor([[0.9], [1], [0.5], [0], [0.99]], device=DEVICE)
    sampler = backends.checked_sampler(DEVICE)
    assert isinstance(sampler, TritonSampler)
    assert sampler.keep_top(weights, top_k, top_p, 1500).equal(TorchSampler().keep_top(weights, top_k, top_p, 1500))


@pytest.mark.slow
def test_chunks_and_drafts_run_as_graphs_that_are_all_captured_beforehand():
    captured = []

    def record(function):
        captured.append(function)
        return recorder()(function)

    model = tiny.build("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    capacity = replace(CAPACITY, sequences=2, step_tokens=8)
    kernels = TritonBackend(torch.float32, DEVICE, record)
    decoder = tiny.tuned(model, kernels, capacity)
    kernels.capture_graphs()
    assert len(captured) == 4  # for one decode and two, and for four rows and eight
    kernels.lookup = None  # so that an eager step would fail
    texts = tiny.texts(9, 6)
    for text, logits in zip(texts, tiny.chunked_logits(decoder, texts, 3, [7, 2]), strict=True):
        torch.testing.assert_close(logits, tiny.reference(model, text), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layer", sampled(checks.LAYERS))
def test_a_layers_attention_agrees_with_the_oracle(layer):
    checks.check_attend(TritonBackend(torch.float32, DEVICE, recorder()), 1e-4, **checks.LAYERS[layer])


@pytest.mark.slow
def test_attention_over_a_cache_of_8_bits_is_close_to_the_oracle():
    kernels = TritonBackend(torch.float32, DEVICE, recorder())
    checks.check_attend(kernels, 0.04, capacity=replace(CAPACITY, int8_cache=True), **checks.LAYERS["full"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "rows"), list(zip(TOLERANCES, (3, 70, 1), strict=False)))
@pytest.mark.parametrize("kind", product_checks.KINDS)
def test_a_quantized_product_is_that_of_the_dequantized_weights(dtype, rows, kind, caplog):
    product_checks.check_product(products.TritonProducts(dtype, DEVICE), TOLERANCES[dtype], kind, rows)
    assert "without" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("gate", [None, "silu", "gelu_tanh"])
def test_the_parts_of_a_matrix_may_differ_in_format(gate):
    product_checks.check_mixed_parts(backends.checked_products(torch.float32, DEVICE), 1e-4, gate)


def test_a_quantized_kernel_that_is_wrong_is_not_used(caplog, monkeypatch):
    monkeypatch.setattr(products.TritonProducts, "_launch", lambda _, x, part, add_to: x.new_ones(len(x), part.outputs))
    product_checks.check_product(products.TritonProducts(torch.float32, DEVICE), 1e-4, "reordered", rows=2)
    assert caplog.text.count("without the Triton product") == 2  # with a bias, and without


@pytest.mark.slow
def test_rounded_weights_decode_through_a_graph_as_they_do_in_pytorch():
    model = tiny.build("llama", num_hidden_layers=1)

    def logits(kernels):
        def make(stored):
            return kernels.matrix(*rounded(stored.read(), bits=4), bias=stored.bias, gate=stored.gate)

        decoder = tiny.tuned(model, kernels, replace(CAPACITY, sequences=1), make)
        return tiny.chunked_logits(decoder, tiny.texts(5), 3, [3])

    found = logits(TritonBackend(torch.float32, DEVICE, recorder()))
    torch.testing.assert_close(found, logits(ReferenceBackend(torch.float32, DEVICE)), atol=1e-4, rtol=0)


class ReallocatesIndices(TritonBackend):
    def begin(self, spans, into=None):
        super().begin(spans, into._replace(tensor=into.tensor.clone()))


class KeepsSlotsOnTheHost(TritonBackend):
    def begin(self, spans, into=None):
        super().begin(spans, into)
        self.slots = self.indices.slots[0].tolist()

    def attend_in_program(self, *arguments):
        slots = torch.zeros_like(self.indices.slots)
        for row, slot in enumerate(self.slots):
            slots[0, row].fill_(slot)
        self.indices = self.indices._replace(slots=slots)
        return super().attend_in_program(*arguments)


class ReadsIndicesBack(TritonBackend):
    def lookup(self, tokens, table):
        return super().lookup(tokens, table)[: len(tokens.tolist())]


def decode_error(kind, record):
    model = tiny.build("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    (text,) = tiny.texts(3)
    kernels = kind(torch.float32, DEVICE, record)
    (logits,) = tiny.chunked_logits(tiny.tuned(model, kernels, replace(CAPACITY, sequences=1)), [text], 1)
    return (logits - tiny.reference(model, text)).nan_to_num(1).abs().max()


def test_decoding_through_a_graph_matches_transformers():
    assert decode_error(TritonBackend, recorder()) < 1e-4


@only_faked
@pytest.mark.parametrize("faulty", [ReallocatesIndices, KeepsSlotsOnTheHost])
def test_the_fake_graph_shows_a_fault_that_running_the_function_again_hides(faulty):
    assert decode_error(faulty, lambda function: function) < 1e-4
    assert decode_error(faulty, fake_graphs.record) > 1e-2


@only_faked
def test_the_fake_graph_refuses_to_wait_for_the_device():
    assert decode_error(ReadsIndicesBack, lambda function: function) < 1e-4
    with pytest.raises(fake_graphs.CaptureError, match="tolist"):
        decode_error(ReadsIndicesBack, fake_graphs.record)


@pytest.mark.slow
def test_the_paged_path_matches_transformers():
    model = tiny.build("gemma2", sliding_window=5, attn_logit_softcapping=2.0).to(DEVICE)
    texts = tiny.texts(21, 6)
    expected = [tiny.reference(model, text) for text in texts]
    decoder = PagedDecoder(model, declared_caches(model), TritonBackend(torch.float32, DEVICE), CAPACITY)
    torch.testing.assert_close(tiny.chunked_logits(decoder, texts, 16, [19, 5]), expected, atol=1e-4, rtol=0)


class SeesOneTokenTooMany(TritonBackend):
    def paged_attention(self, queries, cache, options):
        return super().paged_attention(queries, cache._replace(window=cache.window + 1), options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "given_up"),
    [
        (TritonBackend, []),
        pytest.param(ReadsIndicesBack, ["CUDA graphs"], marks=only_faked),
        pytest.param(SeesOneTokenTooMany, ["CUDA graphs", "Triton kernels"], marks=pytest.mark.exhaustive),
    ],
)
def test_the_self_check_keeps_just_what_works(kind, given_up, caplog, monkeypatch):
    def triton_backend(dtype, device, graphs):
        return kind(dtype, device, recorder() if graphs else None)

    monkeypatch.setattr(backends, "triton_backend", triton_backend)
    backend = backends.checked_triton(on_tiny_mistral(), torch.float16, DEVICE)
    assert re.findall(r"Going on without ([\w ]+),", caplog.text) == given_up
    assert type(backend) is (ReferenceBackend if "Triton kernels" in given_up else kind)
    assert (getattr(backend, "_record", None) is None) == bool(given_up)


class WrongUnlessSplit(TritonBackend):
    def paged_attention(self, queries, cache, options):
        return super().paged_attention(queries, cache, options) * bool(self.card.processors)


class WrongPastATile(TritonBackend):
    def paged_attention(self, queries, cache, options):
        return super().paged_attention(queries, cache, options) * (self.indices.positions < 64)[:, None, None]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [WrongUnlessSplit, WrongPastATile])
def test_the_self_check_reads_a_prompt_as_a_busy_card_does_and_past_its_first_tile(kind, monkeypatch):
    monkeypatch.setattr(backends, "triton_backend", lambda dtype, device, graphs: kind(dtype, device))
    assert type(backends.checked_triton(on_tiny_mistral(), torch.float16, DEVICE, graphs=False)) is ReferenceBackend


@pytest.mark.slow
def test_the_self_checks_graphs_are_gone_when_it_ends(monkeypatch):
    made = []

    def triton_backend(dtype, device, graphs):
        backend = TritonBackend(dtype, device, recorder() if graphs else None)
        made.append(weakref.ref(backend))
        return backend

    monkeypatch.setattr(backends, "triton_backend", triton_backend)
    monkeypatch.setattr(probe, "LONG_STEPS", ((1, 1, 1),))
    gc.disable()
    try:
        kept = backends.checked_triton(on_tiny_mistral(), torch.float16, DEVICE)
        assert [each() for each in made if each()] == [kept]
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("dtype", sampled(TOLERANCES))
def test_adapters_share_a_graph_and_give_the_logits_of_merged_weights(dtype, is_broken, monkeypatch, caplog):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 150}
    model = tiny.build("llama", **shape)
    kernels = TritonBackend(dtype, DEVICE, recorder())
    decoder = tiny.tuned(model, kernels, replace(CAPACITY, sequences=3, step_tokens=32))
    if is_broken:
        monkeypatch.setattr("bentobelt.kernels.cuda.adapters._launch", lambda *_: None)
    references = [model]
    adapters = [None]
    for rank, names in ((18, ("v_proj", "up_proj", "lm_head")), (3, ("q_proj", "k_proj", "down_proj"))):
        merged = tiny.build("llama", **shape)
        updates = {}
        for name, module in merged.named_modules():
            if name.endswith(names):
                a, b = torch.randn(rank, module.in_features) / 5, torch.randn(module.out_features, rank) / 5
                updates[name] = Update(a.numpy(), b.numpy())
                module.weight += b @ a
        references.append(merged)
        adapters.append(decoder.adapter(updates))
    texts = tiny.texts(3, 19, 3, vocabulary=150)
    found = tiny.chunked_logits(decoder, texts, 18, [2, 18, 1], adapters)
    for reference, text, logits in zip(references, texts, found, strict=True):
        torch.testing.assert_close(logits, tiny.reference(reference, text), atol=4 * TOLERANCES[dtype], rtol=0)
    assert ("kernels for adapters" in caplog.text) == is_broken
    assert any(has_adapters for _, has_adapters in kernels._graphs[0]._graphs) != is_broken
