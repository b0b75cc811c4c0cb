import pytest
import torch

from tests import tiny as models
from tests.models.checks import assert_matches, loaded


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
