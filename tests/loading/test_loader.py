import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import bentobelt
from bentobelt.errors import StartupError
from bentobelt.loading.loader import LoadOptions, load
from tests import tiny as models
from tests.loading.checks import assert_matches, loaded


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sharded_files_of_any_dtype_load(tmp_path, dtype):
    model = models.build("qwen2").to(dtype)
    models.save(model, tmp_path, max_shard_size="20KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_matches(loaded(tmp_path).decoder, AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


def test_weights_in_pytorch_format_load_unrounded_whatever_dtype_their_config_names(tmp_path):
    model = models.build("llama")
    (models.save(model, tmp_path) / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    type(model.config)(**model.config.to_dict() | {"dtype": "bfloat16"}).save_pretrained(tmp_path)
    assert_matches(loaded(tmp_path).decoder, model)


REMOTE_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids, past_key_values=None, use_cache=None):
        output = super().forward(input_ids, past_key_values=past_key_values, use_cache=use_cache)
        output.logits = -output.logits
        return output
"""


@pytest.mark.slow
def test_remote_code_is_opt_in_and_matches_transformers(tmp_path):
    (models.save(models.build("llama"), tmp_path) / "own.py").write_text(REMOTE_CODE)
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | own))
    with pytest.raises(StartupError, match="BENTOBELT_TRUST_REMOTE_CODE"):
        loaded(tmp_path)
    ours = loaded(tmp_path, trust_remote_code=True)
    assert ours.path == "plain"
    assert_matches(ours.decoder, AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True))


def test_a_model_that_is_not_causal_is_refused_with_the_reason(tmp_path):
    with pytest.raises(StartupError, match="does not behave as a causal"):
        loaded(models.save(models.build("bert"), tmp_path))


@pytest.mark.parametrize(
    ("damage", "reason"),
    [("cut", "cannot serve"), ("gone", "cannot serve"), ("wider", "of shape"), ("no tokenizer", "tokenizer")],
)
def test_damaged_files_give_one_line(tmp_path, damage, reason):
    weights = models.save(models.build("llama"), tmp_path) / "model.safetensors"
    if damage == "cut":
        weights.write_bytes(weights.read_bytes()[:5000])
    elif damage == "wider":
        models.build("llama", intermediate_size=80).config.save_pretrained(tmp_path)
    elif damage == "gone":
        weights.unlink()
    else:
        for file in tmp_path.glob("tokenizer*"):
            file.unlink()
    with pytest.raises(StartupError, match=reason) as caught:
        bentobelt.LLM(tmp_path)
    assert "\n" not in str(caught.value)


def test_a_checkpoint_that_lacks_one_of_its_biases_is_refused(tmp_path):
    file = models.save(models.build("qwen2"), tmp_path) / "model.safetensors"
    weights = load_file(file)
    del weights["model.layers.0.self_attn.k_proj.bias"]
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(StartupError, match=r"lack the weight model\.layers\.0\.self_attn\.k_proj\.bias"):
        loaded(tmp_path)


def test_a_cache_that_is_larger_than_the_memory_takes_only_what_is_used(tmp_path):
    model = models.build("llama")
    options = LoadOptions(dtype="float32", cache_tokens=2**30)  # some 500 GB
    assert_matches(load(str(models.save(model, tmp_path)), options).decoder, model)
