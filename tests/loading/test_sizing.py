import pytest
import torch

from bentobelt.errors import StartupError
from tests import tiny as models
from tests.loading.checks import assert_matches, loaded


def test_longrope_is_served_as_far_as_its_frequencies_hold(tmp_path):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.5] * 6,
        "long_factor": [4.0] * 6,
        "original_max_position_embeddings": 64,
    }
    model = models.build("phi3", rope_parameters=rope, original_max_position_embeddings=64)
    ours = loaded(models.save(model, tmp_path))
    assert ours.capacity.context == 64
    assert_matches(ours.decoder, model)


@pytest.mark.parametrize(("stated", "expected"), [(64, 256), (256, 256), (300, 300)])
def test_yarn_gives_its_factor_times_the_original_context(tmp_path, stated, expected):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
    model = models.build("qwen2", rope_parameters=rope, max_position_embeddings=stated)
    ours = loaded(models.save(model, tmp_path))
    (text,) = models.texts(256)
    assert ours.capacity.context == expected
    (logits,) = models.chunked_logits(ours.decoder, [text], 64)
    torch.testing.assert_close(logits, models.reference(model, text), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("free", "advice"),
    [(200_000, "with --dtype int8"), (60_000, "with --dtype int4"), (20_000, "take a smaller model")],
)
def test_a_model_that_cannot_fit_is_refused_with_the_option_that_would(tmp_path, monkeypatch, free, advice):
    (models.save(models.build("llama"), tmp_path) / "model.safetensors").unlink()
    monkeypatch.setattr("bentobelt.machine.free_memory", lambda: free)
    with pytest.raises(StartupError, match=advice):
        loaded(tmp_path)


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_a_kv_cache_of_8_bits_holds_more_tokens_in_the_same_memory(tmp_path, monkeypatch, kind):
    model = models.build(kind, head_dim=64)
    monkeypatch.setattr("bentobelt.machine.free_memory", lambda: 10**7)
    options = {"dtype": "float16", "cache_tokens": None}
    wide, quantized = (loaded(models.save(model, tmp_path), **options, cache_dtype=each) for each in ("auto", "int8"))
    assert quantized.capacity.cache_tokens > 1.8 * wide.capacity.cache_tokens
    (text,) = models.texts(40)
    (logits,) = models.chunked_logits(quantized.decoder, [text], 16)
    expected = models.reference(model, text)
    assert (logits - expected).norm() < 0.03 * expected.norm()


def test_a_kv_cache_of_8_bits_is_refused_where_the_model_keeps_its_own(tmp_path):
    with pytest.raises(StartupError, match="kv_cache_dtype int8 is not for the plain path"):
        loaded(models.save(models.build("lfm2", layer_types=["conv", "full_attention"]), tmp_path), cache_dtype="int8")
