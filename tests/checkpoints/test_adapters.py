import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from bentobelt import StartupError
from bentobelt.checkpoints.adapters import AdapterFiles
from bentobelt.checkpoints.model import ADAPTER_CONFIG
from tests import tiny as models
from tests.adapting import adapted

QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(tmp_path):
    adapted(models.build("llama"), tmp_path, target_modules=["q_proj"], r=4)
    return tmp_path


def edit(folder, encoding="utf-8", **fields):
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | fields), encoding)


def read(folder):
    return AdapterFiles.find("mine", str(folder)).read()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is IA3"),
        ({"use_dora": True}, "sets use_dora"),
        ({"modules_to_save": ["lm_head"]}, "sets modules_to_save"),
        ({"bias": "all"}, "sets bias"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights to 'pissa'"),
        ({"of_next_year": {"a": 1}}, "sets of_next_year"),
        ({"r": 129}, "rank 129, and the most is 128"),
        ({"r": 8}, "not of rank 8"),
        ({"lora_alpha": "many"}, "lora_alpha is 'many'"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern cannot be read"),
    ],
)
def test_a_config_that_would_change_the_answer_is_refused_by_name(folder, fields, message):
    edit(folder, **fields)
    with pytest.raises(StartupError, match=f"the adapter 'mine'.*{message}"):
        read(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("base_model.model.model.embed_tokens.lora_embedding_A", torch.ones(4, 9), "lora_embedding_A .* unused"),
        (f"{QUERIES}.lora_B.weight", None, "needs a lora_A and a lora_B"),
        (f"{QUERIES}.lora_B.weight", torch.full((48, 4), torch.nan), "NaN"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused(folder, name, tensor, message):
    file = folder / "adapter_model.safetensors"
    tensors = {key: value.clone() for key, value in (load_file(file) | {name: tensor}).items() if value is not None}
    save_file(tensors, file)
    with pytest.raises(StartupError, match=message):
        read(folder)


def test_a_file_that_is_cut_short_or_missing_is_refused(folder):
    file = folder / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(StartupError, match="is damaged"):
        read(folder)
    file.unlink()
    with pytest.raises(StartupError, match="has no adapter_model"):
        read(folder)
    (folder / ADAPTER_CONFIG).unlink()
    with pytest.raises(StartupError, match=ADAPTER_CONFIG):
        read(folder)


def test_the_digest_follows_what_it_computes_and_not_how_it_is_saved(folder):
    digest = read(folder).digest
    file = folder / "adapter_model.safetensors"
    torch.save(load_file(file), folder / "adapter_model.bin")
    file.unlink()
    edit(folder, "utf-16", lora_dropout=0.5, off_by_default=None)
    assert read(folder).digest == digest
    edit(folder, lora_alpha=10)
    assert read(folder).digest != digest


@pytest.mark.parametrize(
    ("base", "served", "fits"),
    [
        ("Org/Smol-135M-Instruct", "/data/smol_135m_instruct/", True),
        ("unsloth/Meta-Llama-3.1-8B-bnb-4bit", "meta-llama/Llama-3.1-8B", True),
        ("Org/Smol-135M", "Other/Smol-135M-GGUF:Q4_K_M", True),
        ("Org/Smol-135M", "/data/smol-135m.IQ4_XS.gguf", True),
        ("/cache/models--Org--Smol-135M/snapshots/abc", "Org/Smol-135M-AWQ", True),
        (None, "Org/Smol-135M", True),
        ("Org/Smol-135M", "Org/Smol-135M-Instruct", False),
        ("Qwen/Qwen2-7B", "Qwen/Qwen2.5-7B", False),
    ],
)
def test_a_base_is_known_by_its_name_whatever_its_quantization(base, served, fits):
    files = AdapterFiles("mine", None, {"base_model_name_or_path": base}, "folder")
    if fits:
        files.check_base(served)
    else:
        with pytest.raises(StartupError, match=f"made for '{base}'"):
            files.check_base(served)
