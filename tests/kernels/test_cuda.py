"""On a GPU if there is one, and else under Triton's interpreter, which has no bfloat16."""

import itertools
import os
import subprocess
import sys

import pytest
import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.reference import AttentionOptions, TorchKernels
from bentobelt.models import devices
from bentobelt.models.paged import PagedDecoder
from bentobelt.models.tuned import TunedDecoder
from tests import tiny

pytest.importorskip("triton")
from bentobelt.kernels.cuda.backend import Recorder, TritonKernels

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2} | ({torch.bfloat16: 8e-2} if ON_GPU else {})
CAPACITY = Capacity(1024, 256, 256, 4)


def recorder():
    """With no GPU, a "graph" runs the kernels again on the padded inputs."""
    return Recorder() if ON_GPU else lambda function: function


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("options", [{}, {"window": 21}, {"chunk": 24}, {"softcap": 2.0, "sinks": True}])
@pytest.mark.parametrize(("heads", "kv_heads", "key_dim", "value_dim"), [(6, 2, 64, 64), (2, 2, 24, 10)])
def test_attention_agrees_with_the_reference(dtype, options, heads, kv_heads, key_dim, value_dim):
    torch.manual_seed(0)
    both = [kind(dtype, CAPACITY, DEVICE) for kind in (TorchKernels, TritonKernels)]
    cache = both[0].cache(kv_heads, key_dim, value_dim)
    cache.keys.normal_(), cache.values.normal_()
    scoring = AttentionOptions(
        0.2, **options | ({"sinks": torch.randn(heads, device=DEVICE)} if "sinks" in options else {})
    )
    for shapes in ([(70, 30), (1, 140), (5, 0)], [(1, 0), (1, 77)]):
        spans = [
            Span(0, [0] * count, start, range(60 - index, 0, -3), 1) for index, (count, start) in enumerate(shapes)
        ]
        queries, results = torch.randn(sum(count for count, _ in shapes), heads, key_dim).to(DEVICE, dtype), []
        for kernels in both:
            kernels.begin(spans)
            results.append(kernels.paged_attention(queries, cache, scoring))
        torch.testing.assert_close(*results, atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "smollm3"])
def test_the_tuned_path_matches_transformers_through_padded_graphs(kind):
    model, texts = tiny.build(kind, **{"no_rope_layers": [1, 0]} if kind == "smollm3" else {}), tiny.texts(21, 6, 9)
    decoder = TunedDecoder(
        model.config, model.state_dict().get, TritonKernels(torch.float32, CAPACITY, DEVICE, recorder()), 256
    )
    decoder.forward([Span(0, texts[0], 0, range(4), 0)])
    for text, logits in zip(texts, tiny.chunked_logits(decoder, texts, 16, [19, 3, 7]), strict=True):
        torch.testing.assert_close(logits, tiny.reference(model, text), atol=1e-4, rtol=0)


def test_the_paged_path_matches_transformers():
    model, texts = tiny.build("gemma2", sliding_window=5, attn_logit_softcapping=2.0).to(DEVICE), tiny.texts(21, 6)
    expected = [tiny.reference(model, text) for text in texts]
    found = tiny.chunked_logits(PagedDecoder(model, TritonKernels(torch.float32, CAPACITY, DEVICE)), texts, 16, [19, 5])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_the_self_check_keeps_what_works(caplog):
    kernels = devices.checked_kernels(
        devices.specimen(tiny.build("llama", num_attention_heads=2).config), torch.float16, CAPACITY, DEVICE
    )
    assert isinstance(kernels, TritonKernels)
    assert ("without CUDA graphs" in caplog.text) != ON_GPU


def test_the_self_check_falls_back_when_a_kernel_is_wrong(caplog, monkeypatch):
    class Faulty(TorchKernels):
        def paged_attention(self, queries, cache, scoring):
            return super().paged_attention(queries, cache, AttentionOptions(scoring.scale))

    monkeypatch.setattr(devices, "_triton", lambda dtype, capacity, device, graphs: Faulty(dtype, capacity, device))
    assert (
        type(devices.checked_kernels(devices.specimen(tiny.build("llama").config), torch.bfloat16, CAPACITY, DEVICE))
        is TorchKernels
    )
    assert "without Triton kernels" in caplog.text


def compile_all():
    import triton
    from triton.backends.compiler import GPUTarget

    from bentobelt.kernels.cuda import fused
    from bentobelt.kernels.cuda.attention import paged_attention

    types = dict.fromkeys(("runs", "tables", "positions", "slots"), "*i64") | dict.fromkeys(("window", "chunk"), "i32")
    types |= dict.fromkeys(("gain", "rotary", "query_gain", "key_gain"), "*fp32") | dict.fromkeys(
        ("eps", "scale", "softcap"), "fp32"
    )
    sizes = dict.fromkeys(("DIM", "WIDTH", "KEY_DIM", "VALUE_DIM", "KEY_WIDTH", "VALUE_WIDTH"), 128)
    sizes |= {"HEADS": 32, "KV_HEADS": 8, "GROUP": 4, "BLOCK": 16, "STRIDE": 64, "ROTATES": True, "NORMS": True}
    for architecture, (dtype, rows) in itertools.product((80, 90), (("*bf16", 64), ("*fp16", 16))):
        for kernel in (paged_attention, fused.rms_norm, fused.swiglu, fused.rotate_and_store):
            constants = {
                name: (sizes | {"ROWS": rows}).get(name, rows == 16) for name in kernel.arg_names if name.isupper()
            }
            signature = {
                name: "constexpr" if name in constants else types.get(name, dtype) for name in kernel.arg_names
            }
            source = triton.compiler.ASTSource(kernel, signature, constants)
            built = triton.compile(source, GPUTarget("cuda", architecture, 32), {"num_stages": 2})
            assert built.asm["cubin"]
            assert built.metadata.shared < 100_000


def test_the_kernels_compile_for_sm_80_and_sm_90():
    script = "import os, tests.kernels.test_cuda as tests; tests.compile_all()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)
