import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from bentobelt.checkpoints.model import find
from tests import tiny
from tests.loading.checks import loaded

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
}
CASES = [("gemma3", "gemma3_text", "tuned"), ("mistral3", "mistral", "tuned"), ("mistral3", "ministral3", "tuned")]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "text_kind", "path"), CASES)
def test_the_text_model_inside_a_multimodal_checkpoint_is_served(kind, text_kind, path, tmp_path):
    text_config = AutoConfig.for_model(text_kind, **tiny.SHAPE).to_dict()
    config = AutoConfig.for_model(kind, text_config=text_config, vision_config=VISION | {"patch_size": 14})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for weight in model.parameters():
        weight += torch.randn_like(weight) * 0.1
    assert find(str(tiny.save(model, tmp_path))).task == "generation"
    ours = loaded(tmp_path)
    assert ours.path == path
    (text,) = tiny.texts(30)
    (logits,) = tiny.chunked_logits(ours.decoder, [text], 16, [25])
    torch.testing.assert_close(logits, tiny.reference(model, text), atol=1e-4, rtol=0)
