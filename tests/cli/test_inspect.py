"""`bentobelt inspect` on configs of real sizes, which have shown faults that tiny ones hide."""

import json

import pytest
from click.testing import CliRunner

from bentobelt import machine
from bentobelt.cli.main import main

SLIDING, FULL = "sliding_attention", "full_attention"
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}
GEMMA4_31B = {
    "model_type": "gemma4_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
}
GEMMA4_E2B = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "num_hidden_layers": 35,
    "layer_types": [*[SLIDING] * 4, FULL] * 7,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
}
NEMOTRON_NANO = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME",
    "hidden_size": 2688,
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "moe_intermediate_size": 1856,
}
GRANITE4_TINY = {
    "model_type": "granitemoehybrid",
    "hidden_size": 1536,
    "intermediate_size": 512,
    "num_hidden_layers": 40,
    "layer_types": [*["mamba"] * 5, "attention", *["mamba"] * 4] * 4,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
    "num_local_experts": 64,
    "mamba_n_heads": 48,
    "mamba_d_state": 128,
}
# The bytes of 16-bit keys and values for a token, and those of windows and float32 states for a sequence.
# A draft head is one layer more.
CASES = {  # a head's key or value has two bytes for each dim, and a scale
    "Qwen3.5-27B": (QWEN3_5_27B, 16 * 4 * 2 * 516, 48 * (48 * 128 * 128 + 3 * 10240) * 4),
    "Gemma 4 31B": (GEMMA4_31B, 10 * 4 * 2 * 1028, 50 * 16 * 2 * 516 * 1024),
    "Gemma 4 E2B": (GEMMA4_E2B, 3 * 2 * 1028, 12 * 2 * 516 * 512),
    "Nemotron 3 Nano": (NEMOTRON_NANO, 6 * 2 * 2 * 260, 23 * (64 * 64 * 128 + 3 * 6144) * 4),
    "Granite 4 Tiny": (GRANITE4_TINY, 4 * 4 * 2 * 260, 36 * (48 * 64 * 128 + 3 * 3328) * 4),
    "GLM-4.7-Flash": ({"model_type": "glm4_moe_lite"}, 47 * 1156, 0),
    "DeepSeek V3": ({"model_type": "deepseek_v3"}, (61 + 1) * 1156, 0),
    "Qwen3-Next": ({"model_type": "qwen3_next"}, (12 + 1) * 2 * 2 * 516, 36 * (32 * 128 * 128 + 3 * 8192) * 4),
    "Muse Glimmer": ({"model_type": "muse_glimmer"}, 13 * 2 * 2 * 260, 39 * 2 * 2 * 260 * 2048),
}


def inspected(config, folder, *flags):
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    return CliRunner().invoke(main, ["inspect", str(folder), "--device", "cpu", *flags])


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_real_config_alone_takes_the_tuned_path_and_gives_the_size_of_its_cache(name, tmp_path):
    config, token_bytes, sequence_bytes = CASES[name]
    facts = json.loads(inspected(config, tmp_path, "--json").stdout)
    assert facts["path"] == "tuned", facts["reason"]
    found = (facts["cache_bytes_per_token"], facts["cache_bytes_per_sequence"])
    assert found == pytest.approx((token_bytes, sequence_bytes), rel=0.005)  # pages are of one size


def test_it_says_at_which_dtypes_a_model_fits(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_on", lambda _: 64 * 10**9)
    dtypes = json.loads(inspected(QWEN3_5_27B, tmp_path, "--json", "--max-memory", "32GB").stdout)["dtypes"]
    assert dtypes["bfloat16"]["bytes"] == pytest.approx(53.8e9, rel=0.01)
    assert 0 == dtypes["auto"]["context"] < dtypes["int8"]["context"] < dtypes["int4"]["context"] < 262144
    assert "takes the tuned path" in inspected(QWEN3_5_27B, tmp_path).stdout


def test_it_gives_the_reason_for_another_path_and_refuses_other_tasks(tmp_path):
    facts = json.loads(inspected({"model_type": "gpt2", "n_layer": 2}, tmp_path, "--json").stdout)
    assert (facts["path"], facts["cache_bytes_per_token"]) == ("paged", None)
    assert "no family" in facts["reason"]
    refusal = inspected({"model_type": "bert", "architectures": ["BertModel"]}, tmp_path)
    assert refusal.exit_code == 1
    assert "only language models" in refusal.stderr
