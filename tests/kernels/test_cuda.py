"""On a GPU if there is one, and else under Triton's interpreter, which has no bfloat16."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.pytorch.backend import AttentionOptions, TorchKernels
from bentobelt.kernels.pytorch.sampling import TorchSampler
from bentobelt.lowrank import Update
from bentobelt.models import devices, families
from bentobelt.models.paged import PagedDecoder
from bentobelt.models.rounding import rounded
from bentobelt.models.tuned import TunedDecoder
from tests import tiny
from tests.cases import sampled
from tests.kernels import attention_checks as checks
from tests.kernels import product_checks
from tests.kernels.attention_checks import CAPACITY
from tests.models.architectures import ARCHITECTURES

pytest.importorskip("triton")
from bentobelt.kernels.cuda import products
from bentobelt.kernels.cuda.backend import TritonKernels
from bentobelt.kernels.cuda.graphs import Recorder
from bentobelt.kernels.cuda.sampling import TritonSampler
from tests.kernels import fake_graphs

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2}
if ON_GPU:
    TOLERANCES[torch.bfloat16] = 8e-2

# Rows that pad a graph hold whatever was in memory, and the interpreter warns of what becomes of it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
only_faked = pytest.mark.skipif(ON_GPU, reason="a real graph with this fault could read freed memory")


def recorder():
    return Recorder() if ON_GPU else fake_graphs.record


def specimen(**changes):
    return devices.specimen(families.describe(tiny.build("llama", **changes).config))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("options", checks.OPTIONS)
@pytest.mark.parametrize("shape", checks.HEAD_SHAPES)
def test_paged_attention_agrees_with_the_oracle(dtype, options, shape):
    checks.check_paged_attention(TritonKernels(dtype, CAPACITY, DEVICE), TOLERANCES[dtype], options, shape)


@pytest.mark.slow
@pytest.mark.parametrize("options", checks.OPTIONS)
def test_attention_that_is_split_along_the_context_agrees_with_the_oracle(options):
    kernels = TritonKernels(torch.float32, CAPACITY, DEVICE)
    kernels.processors = 6  # which gives three stretches
    checks.check_paged_attention(kernels, 1e-4, options, checks.HEAD_SHAPES[1])


@pytest.mark.parametrize("with_top_k", [False, True])
def test_the_search_for_cut_offs_keeps_what_a_sort_does(with_top_k):
    logits = 3 * torch.randn(5, 1500, generator=torch.Generator().manual_seed(0)).round(decimals=1)  # with ties
    logits[4, 9:] = -torch.inf
    weights = (logits - logits.amax(1, keepdim=True)).exp().to(DEVICE)
    top_k = torch.tensor([[0], [300], [1], [2000], [20]], device=DEVICE) if with_top_k else None
    top_p = torch.tensor([[0.9], [1], [0.5], [0], [0.99]], device=DEVICE)
    sampler = devices.checked_sampler(DEVICE)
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
    kernels = TritonKernels(torch.float32, capacity, DEVICE, record)
    decoder = tiny.tuned(model, kernels, CAPACITY.context)
    kernels.give_up_cache()
    kernels.settle(capacity)
    assert len(captured) == 4  # for one decode and two, and for four rows and eight
    kernels.embed = None  # so that an eager step would fail
    texts = tiny.texts(9, 6)
    for text, logits in zip(texts, tiny.chunked_logits(decoder, texts, 3, [7, 2]), strict=True):
        torch.testing.assert_close(logits, tiny.reference(model, text), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layer", sampled(checks.LAYERS))
def test_a_layers_attention_agrees_with_the_oracle(layer):
    checks.check_attend(TritonKernels(torch.float32, CAPACITY, DEVICE, recorder()), 1e-4, **checks.LAYERS[layer])


@pytest.mark.slow
def test_attention_over_a_cache_of_8_bits_is_close_to_the_oracle():
    kernels = TritonKernels(torch.float32, replace(CAPACITY, int8_cache=True), DEVICE, recorder())
    checks.check_attend(kernels, 0.04, **checks.LAYERS["full"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "rows"), list(zip(TOLERANCES, (70, 3, 1), strict=False)))
@pytest.mark.parametrize("kind", product_checks.KINDS)
def test_a_narrow_product_is_that_of_the_dequantized_weights(dtype, rows, kind, caplog):
    product_checks.check_product(products.TritonProducts(dtype, DEVICE), TOLERANCES[dtype], kind, rows)
    assert "without" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("gate", [None, "silu", "gelu_tanh"])
def test_the_parts_of_a_matrix_may_differ_in_format(gate):
    product_checks.check_mixed_parts(devices.checked_products(torch.float32, DEVICE), 1e-4, gate)


def test_a_narrow_kernel_that_is_wrong_is_not_used(caplog, monkeypatch):
    monkeypatch.setattr(products, "_launch", lambda x, part, add_to: x.new_ones(len(x), part.outputs))
    product_checks.check_product(products.TritonProducts(torch.float32, DEVICE), 1e-4, "reordered", rows=2)
    assert caplog.text.count("without the Triton product") == 2  # with a bias, and without


@pytest.mark.slow
def test_rounded_weights_decode_through_a_graph_as_they_do_in_pytorch():
    model = tiny.build("llama", num_hidden_layers=1)

    def logits(kernels):
        def make(stored):
            return kernels.matrix(*rounded(stored.read(), bits=4), bias=stored.bias, gate=stored.gate)

        decoder = TunedDecoder(families.describe(model.config), model.state_dict(), kernels, CAPACITY.context, make)
        return tiny.chunked_logits(decoder, tiny.texts(5), 3, [3])

    capacity = replace(CAPACITY, sequences=1)
    found = logits(TritonKernels(torch.float32, capacity, DEVICE, recorder()))
    torch.testing.assert_close(found, logits(TorchKernels(torch.float32, capacity, DEVICE)), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["gemma2", "qwen3", "smollm3", "phi3/partial"]))
def test_the_tuned_path_matches_transformers_through_padded_graphs(name):
    model = tiny.build(name.partition("/")[0], **ARCHITECTURES[name][1])
    texts = tiny.texts(21, 6, 9)
    decoder = tiny.tuned(model, TritonKernels(torch.float32, CAPACITY, DEVICE, recorder()), CAPACITY.context)
    decoder.forward([Span(0, texts[0], 0, range(4), logit_count=0)])
    for text, logits in zip(texts, tiny.chunked_logits(decoder, texts, 16, [19, 3, 7]), strict=True):
        torch.testing.assert_close(logits, tiny.reference(model, text), atol=1e-4, rtol=0)


class ReallocatesIndices(TritonKernels):
    def begin(self, spans, into=None):
        super().begin(spans, into._replace(tensor=into.tensor.clone()))


class KeepsSlotsOnTheHost(TritonKernels):
    def begin(self, spans, into=None):
        super().begin(spans, into)
        self.slots = self.indices.slots.tolist()

    def rotate_and_store(self, qkv, attention, cache):
        slots = torch.zeros_like(self.indices.slots)
        for row, slot in enumerate(self.slots):
            slots[row].fill_(slot)
        self.indices = replace(self.indices, slots=slots)
        return super().rotate_and_store(qkv, attention, cache)


class ReadsIndicesBack(TritonKernels):
    def logit_rows(self, x):
        return x[self.indices.logit_rows.tolist()]


def decode_error(kind, record):
    model = tiny.build("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    (text,) = tiny.texts(3)
    kernels = kind(torch.float32, replace(CAPACITY, sequences=1), DEVICE, record)
    (logits,) = tiny.chunked_logits(tiny.tuned(model, kernels, CAPACITY.context), [text], 1)
    return (logits - tiny.reference(model, text)).nan_to_num(1).abs().max()


def test_decoding_through_a_graph_matches_transformers():
    assert decode_error(TritonKernels, recorder()) < 1e-4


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
    decoder = PagedDecoder(model, TritonKernels(torch.float32, CAPACITY, DEVICE))
    torch.testing.assert_close(tiny.chunked_logits(decoder, texts, 16, [19, 5]), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_self_check_keeps_what_works(caplog):
    kernels = devices.checked_kernels(specimen(num_attention_heads=2), torch.float16, CAPACITY, DEVICE)
    assert isinstance(kernels, TritonKernels)
    assert ("without CUDA graphs" in caplog.text) != ON_GPU


def test_the_self_check_falls_back_when_a_kernel_is_wrong(caplog, monkeypatch):
    class IgnoresWindows(TorchKernels):
        def paged_attention(self, queries, cache, options):
            return super().paged_attention(queries, cache, AttentionOptions(options.scale))

    monkeypatch.setattr(
        devices, "_triton", lambda dtype, capacity, device, graphs: IgnoresWindows(dtype, capacity, device)
    )
    kernels = devices.checked_kernels(specimen(), torch.bfloat16, CAPACITY, DEVICE)
    assert type(kernels) is TorchKernels
    assert "without Triton kernels" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("target", sampled(["80 *fp16", "90 *bf16", "80 *bf16", "90 *fp16"], 2))
def test_the_kernels_compile_for_sm_80_and_sm_90(target):
    command = [sys.executable, "-m", "tests.kernels.compile_triton", *target.split()]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("is_broken", [False, True])
@pytest.mark.parametrize("dtype", sampled(TOLERANCES))
def test_adapters_share_a_graph_and_give_the_logits_of_merged_weights(dtype, is_broken, monkeypatch, caplog):
    shape = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 150}
    model = tiny.build("llama", **shape)
    kernels = TritonKernels(dtype, replace(CAPACITY, sequences=3, step_tokens=32), DEVICE, recorder())
    decoder = tiny.tuned(model, kernels, CAPACITY.context)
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
    assert any(has_adapters for _, has_adapters in kernels._graphs._graphs) != is_broken
