"""A file gives the logits that transformers gives with the weights that the `gguf` package dequantizes."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests import tiny
from tests.checkpoints.gguf import writer
from tests.loading.checks import assert_matches, loaded

pytestmark = pytest.mark.slow

MIXED = (Type.Q4_0, Type.Q8_0, Type.Q5_0, Type.F16)
GEMMA = {"query_pre_attn_scalar": 16, "sliding_window": 9}
FAMILIES = {
    "llama": {"attention_bias": True},
    "mixtral": {"num_local_experts": 4},
    "smollm3": {"num_hidden_layers": 4},
    "granite": {"attention_multiplier": 0.2, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True},
    "gemma": {},
    "gemma2": {"attn_logit_softcapping": 2.0, **GEMMA},
    "gemma3_text": {"num_hidden_layers": 6, **GEMMA},
    "phi3": {"sliding_window": 9},
    "olmo2": {},
}


def texts(*lengths):
    return tiny.texts(*lengths, vocabulary=writer.SHAPE["vocab_size"])


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_of_mixed_types_matches_transformers(family, tmp_path):
    model = writer.build(family, **FAMILIES[family])
    file = writer.write(model, tmp_path / "model.gguf", MIXED)
    assert_matches(loaded(file).decoder, model)

    (text,) = texts(40)
    expected = tiny.reference(model, text)
    (quantized,) = tiny.chunked_logits(loaded(file, dtype="auto").decoder, [text], 16)
    assert ((quantized - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.04, "inputs are rounded to 8 bits"


LONG = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("scaling", ["linear", "yarn"])
def test_rope_scaling_is_kept(scaling, tmp_path):
    rope = (
        {"rope_type": scaling, **LONG}
        if scaling == "yarn"
        else {"rope_type": scaling, "rope_theta": 100.0, "factor": 4.0}
    )
    model = writer.build(rope_parameters=rope)
    values = {"llama.rope.scaling.type": scaling, "llama.rope.scaling.factor": 4.0}
    values["llama.rope.scaling.original_context_length"] = 128
    if scaling == "yarn":  # as in DeepSeek-R1-0528-Qwen3-8B, where llama.cpp and transformers both take 1.139
        values["llama.rope.scaling.yarn_attn_factor"] = 0.878
        assert model.model.rotary_emb.attention_scaling == pytest.approx(1.139, abs=1e-3)
    assert_matches(loaded(writer.write(model, tmp_path / "model.gguf", values=values)).decoder, model)


@pytest.mark.parametrize("original_context", [8192, 32])
def test_rope_factors_in_a_tensor_are_kept(original_context, tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = writer.build(rope_parameters=rope | {"original_max_position_embeddings": original_context})
    unscaled = 5e5 ** -(torch.arange(8) / 8)
    factors = (unscaled / model.model.rotary_emb.inv_freq).numpy()
    file = writer.write(model, tmp_path / "model.gguf", tensors={"rope_freqs.weight": factors})
    assert_matches(loaded(file).decoder, model)
