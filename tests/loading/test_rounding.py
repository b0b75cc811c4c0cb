"""`dtype` int8 and int4, from one matrix to a whole model."""

import pytest
import torch

from bentobelt.errors import StartupError
from bentobelt.loading.rounding import rounded
from tests import tiny
from tests.loading.architectures import ARCHITECTURES
from tests.loading.checks import loaded

WIDE = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


# No quantizer of a normal distribution can err by less than 2^-bits.
@pytest.mark.parametrize(("bits", "most"), [(4, 0.112), (5, 0.061), (6, 0.034), (8, 0.009)])
def test_the_error_is_that_of_a_normal_distribution_even_with_outliers(bits, most):
    weight = noise(200, 512)
    weight[:, 7] *= 30
    (quantized,) = rounded([weight], bits)
    assert 2**-bits < error(quantized.dequantize(), weight) < most


def test_knowing_the_inputs_sizes_protects_the_large_ones():
    weight = noise(200, 512)
    sizes = torch.ones(512).index_fill(0, torch.tensor([3, 300]), 100)
    x = noise(50, 512, seed=1) * sizes
    blind, informed = (error(x @ rounded([weight], 4, each)[0].dequantize().T, x @ weight.T) for each in (None, sizes))
    assert informed < blind / 2


def test_a_row_of_zeros_stays_zero_and_any_width_is_rounded():
    weight = noise(3, 77)
    weight[1] = 0
    found = rounded([weight], 8, torch.rand(77))[0].dequantize()
    assert not found[1].any()
    assert error(found, weight) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama/tied", "gemma2", "phi3", "gpt2", "qwen3_moe", "gpt_oss", "lfm2"])
def test_each_path_is_close_to_transformers_at_16_8_and_4_bits(name, tmp_path):
    path, changes = ARCHITECTURES[name]
    model = tiny.build(name.partition("/")[0], **WIDE | changes)
    tiny.save(model, tmp_path)
    (text,) = tiny.texts(40)
    expected = tiny.reference(model, text)
    errors = []
    for dtype in ("int16", "int8", "int4"):
        ours = loaded(tmp_path, dtype=dtype)
        assert ours.path == path
        (logits,) = tiny.chunked_logits(ours.decoder, [text], 16, [35])
        errors.append(float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()))
    assert errors == sorted(errors)
    assert [found < most for found, most in zip(errors, (0.003, 0.05, 0.3), strict=True)] == [True] * 3


@pytest.mark.parametrize(("dtype", "cache_dtype"), [("int8", "int8"), ("int4", "auto")])
def test_an_answer_has_the_same_bits_under_any_load(tmp_path, dtype, cache_dtype):
    decoder = loaded(
        tiny.save(tiny.build("gemma3_text", **WIDE), tmp_path), dtype=dtype, cache_dtype=cache_dtype
    ).decoder
    texts = tiny.texts(70, 9, 33, 120)
    alone = [tiny.chunked_logits(decoder, [text], 1)[0] for text in texts]
    for chunk in (7, 120):
        torch.testing.assert_close(tiny.chunked_logits(decoder, texts, chunk), alone, atol=0, rtol=0)


def test_a_kernel_that_is_wrong_for_a_kind_of_weight_stops_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr("bentobelt.quantized.Quantized._row_factors", lambda weight: weight.scales * 1e-9)
    model = tiny.build("llama")
    model.model.norm.weight += 0.125  # or another test may have left these weights in the cache, already checked
    with pytest.raises(StartupError, match="kernels for weights in 8 bits fail their check"):
        loaded(tiny.save(model, tmp_path), dtype="int8")
