"""Each format on each path, against transformers with the weights that the files stand for."""

import pytest
import torch

from tests import tiny
from tests.checkpoints.safetensors import writers
from tests.loading.checks import assert_matches, loaded

pytestmark = pytest.mark.slow

GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
FORMATS = {
    "AWQ": lambda model, folder: writers.rewritten(model, folder, *writers.awq()),
    "GPTQ": lambda model, folder: writers.rewritten(model, folder, *writers.gptq(sym=False, desc_act=True)),
    "FP8": lambda model, folder: writers.rewritten(model, folder, writers.fp8((16, 32), "weight_scale_inv"), FP8),
    "W4A16": lambda model, folder: writers.compressed(model, folder, (GROUPS, ["Linear"])),
    "W8A8": lambda model, folder: writers.compressed(model, folder, ("W8A8", ["Linear"])),
}
FAMILIES = {
    "qwen2": {},
    "phi3": {},
    "olmo2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32, "tie_word_embeddings": False},
}


def error(folder, model, dtype):
    (text,) = tiny.texts(40)
    expected = tiny.reference(model, text)
    (logits,) = tiny.chunked_logits(loaded(folder, dtype=dtype).decoder, [text], 16, [35])
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).median()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("name", FORMATS)
def test_a_quantized_checkpoint_matches_transformers(name, family, tmp_path):
    torch.manual_seed(0)
    model = writers.build(family, **FAMILIES[family])
    FORMATS[name](model, tmp_path)
    assert_matches(loaded(tmp_path).decoder, model)
    assert error(tmp_path, model, "auto") < 0.05, "inputs are rounded to 8 bits"


def test_a_cpu_rounds_fp8_only_when_asked(tmp_path):
    model = writers.build()
    FORMATS["FP8"](model, tmp_path)
    assert error(tmp_path, model, "auto") < 1e-5 < error(tmp_path, model, "int8") < 0.05


@pytest.mark.parametrize(("desc_act", "path"), [(False, "tuned"), (True, "paged")])
def test_quantized_experts_keep_their_integers(desc_act, path, tmp_path, caplog):
    model = writers.build("qwen3_moe", num_experts=4, num_experts_per_tok=4, moe_intermediate_size=64)
    writers.rewritten(model, tmp_path, *writers.gptq(sym=False, desc_act=desc_act))
    found = loaded(tmp_path)
    assert found.path == path
    assert_matches(found.decoder, model)
    assert "8 bits" not in caplog.text
