import pytest
import torch

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError
from bentobelt.loading import sizing
from bentobelt.loading.loader import Loader, LoadOptions
from tests import tiny as models
from tests.loading.architectures import ARCHITECTURES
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
    [(200_000, "with --dtype int8"), (70_000, "with --dtype int4"), (20_000, "take a smaller model")],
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
        loaded(models.save(models.build("mamba", intermediate_size=None), tmp_path), cache_dtype="int8")


def test_a_hybrids_states_share_the_room_for_its_cache_and_are_counted(tmp_path):
    """A state has 4 heads of 10 by 64 floats, with their padding, and 3 inputs of 184 in 576."""
    folder = models.save(models.build("qwen3_5_text", **ARCHITECTURES["qwen3_5_text"][1]), tmp_path)
    state_bytes = (4 * 10 * 64 + 576) * 4
    loader = Loader(Checkpoint(str(folder)), LoadOptions(dtype="float32"))
    model = loader.load(loader.footprint.weight_bytes + 10**6)
    assert model.capacity.state_slots == 4 + (10**6 - 4 * state_bytes) // 2 // state_bytes
    assert 0.95 * 10**6 < model.held_bytes - loader.footprint.weight_bytes <= 10**6
    more = Loader(Checkpoint(str(folder)), LoadOptions(dtype="float32", state_slots=1004))
    assert more.footprint.need.least - loader.footprint.need.least == 1000 * state_bytes


def test_stated_sizes_of_a_hybrids_two_caches_are_kept_and_the_other_gets_what_is_left():
    cache = sizing.CacheSize(token_bytes=100, state_bytes=10_000)
    of_tokens = sizing.capacity(cache, 8192, LoadOptions(cache_tokens=8000, cache_bytes=900_000), 10**9)
    assert (of_tokens.cache_tokens, of_tokens.state_slots) == (8000, 10)
    of_slots = sizing.capacity(cache, 8192, LoadOptions(state_slots=90), spare_bytes=10**6)
    assert of_slots.state_slots == 90
    assert 0 < of_slots.cache_tokens < 1000
