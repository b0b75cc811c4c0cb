"""A file gives back the weights that it was converted from, and a config with which they compute the same."""

import json
from contextlib import suppress
from functools import partial

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoConfig, AutoModel

from bentobelt import StartupError
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.gguf.architectures import deepseek
from bentobelt.checkpoints.gguf.header import read_header
from bentobelt.checkpoints.gguf.network import read_network
from bentobelt.checkpoints.gguf.tensors import Shard, locate, read_numbers
from bentobelt.checkpoints.tasks import recognize
from bentobelt.quantized import Quantized, as_floats
from tests import tiny
from tests.checkpoints.gguf import converted, writer


def fused_qwen35():
    made = converted.qwen35().fuse("attn_qkv_gate.weight", "attn_qkv.weight", "attn_gate.weight")
    return made.fuse("ssm_beta_alpha.weight", "ssm_beta.weight", "ssm_alpha.weight").fuse_qkv().add_draft_layer()


def qwen35moe_as_quantize_leaves_it():
    return converted.qwen35moe().fuse_experts().change("gate_inp_shexp", lambda weight: weight[0])


CASES = {
    "granitemoe": converted.granitemoe,
    "granitemoe-fused": lambda: converted.granitemoe().fuse_qkv(),
    "granitehybrid": converted.granitehybrid,
    "qwen35": converted.qwen35,
    "qwen35-fused": fused_qwen35,
    "qwen35-mtp": lambda: converted.qwen35().add_draft_head(
        {1: "mtp.layers.0"}, ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"], added=1
    ),
    "deepseek2-mtp": lambda: converted.deepseek2().add_draft_head(
        {2: "model.layers.3"}, [f"model.layers.3.{each}" for each in ("enorm", "hnorm", "eh_proj", "shared_head.norm")]
    ),
    "nemotron_h-mtp": lambda: converted.nemotron_h("moe").add_draft_head(
        {1: "mtp.layers.0", 2: "mtp.layers.1"},
        [f"mtp.layers.{each}" for each in ("0.enorm", "0.hnorm", "0.eh_proj", "1.final_layernorm")],
    ),
    "qwen35moe": qwen35moe_as_quantize_leaves_it,
    "qwen3next": converted.qwen3next,
    "qwen3next-early": lambda: converted.qwen3next(is_early=True),
    "qwen3vlmoe": converted.qwen3vlmoe,
    "gpt-oss": lambda: converted.gpt_oss().fuse_qkv().fuse_qkv("bias"),
    "gemma4-shared": converted.gemma4_with_shared_layers,
    "gemma4-shared-fused": lambda: converted.gemma4_with_shared_layers().fuse_qkv(),
    "gemma4-experts": lambda: converted.gemma4_with_experts().fuse_experts(),
    "nemotron_h": converted.nemotron_h,
    "nemotron_h_moe": lambda: converted.nemotron_h("moe").add_draft_layer(),
    "lfm2": converted.lfm2,
    "lfm2moe": converted.lfm2moe,
    "deepseek2": lambda: converted.deepseek2().add_draft_layer(),
    "deepseek2-early": lambda: converted.deepseek2(is_early=True),
    "mistral3": converted.ministral3,
    "muse-glimmer": converted.muse_glimmer,
}
HEAD_FIELDS = ("logits_scaling", "output_multiplier", "final_logit_softcapping", "tie_word_embeddings")


def read(file):
    with Checkpoint(str(file)).open_weights() as weights:
        return {name: weights.get(name) for name in list(weights.keys())}


def unstacked(weights):
    stacks = {name: weight if "{}" in name else [weight] for name, weight in weights.items()}
    return {name.format(number): weight for name, stack in stacks.items() for number, weight in enumerate(stack)}


def refusal(made, folder):
    with pytest.raises(StartupError) as caught:
        read(made.write(folder / "odd.gguf"))
    return str(caught.value)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_and_the_config_are_those_of_the_source(case, tmp_path):
    made = CASES[case]()
    file = made.write(tmp_path / "model.gguf")
    torch.testing.assert_close(read(file), unstacked(made.weights))

    checkpoint = Checkpoint(str(file))
    assert recognize(checkpoint, json.loads(checkpoint.file("config.json").read_text())) == "generation"
    config = AutoConfig.from_pretrained(checkpoint.file("config.json").parent)
    for field in ("model_type", *HEAD_FIELDS):
        assert getattr(config, field, None) == getattr(made.model.config, field, None)
    assert bool(getattr(config, "num_nextn_predict_layers", 0)) == case.endswith("-mtp")
    source = made.model.model
    rebuilt = AutoModel.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    rebuilt.load_state_dict(source.state_dict())
    text = torch.tensor(tiny.texts(40, vocabulary=writer.SHAPE["vocab_size"]))
    ours, theirs = (model(text, use_cache=False).last_hidden_state for model in (rebuilt, source))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", ["qwen35-fused", "qwen35moe", "qwen3next-early", "gemma4-experts", "deepseek2"])
def test_matrices_stay_quantized_when_they_are_split_or_reordered(case, tmp_path):
    made = CASES[case]()
    weights = read(made.write(tmp_path / "model.gguf", Type.Q8_0))
    for name, expected in unstacked(made.weights).items():
        assert isinstance(weights[name], Quantized) or "proj" not in name or "router" in name, name
        torch.testing.assert_close(as_floats(weights[name]), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("qwen35", "ssm.time_step_rank", 3),
        ("qwen35", "nextn_predict_layers", 3),
        ("granitehybrid", "attention.head_count_kv", [1, 2, 0]),
        ("granitemoe", "rope.scaling.finetuned", False),
        ("gpt-oss", "rope.freq_base_swa", 10.0),
        ("gemma4-shared", "attention.shared_kv_layers", 3),
        ("gemma4-shared", "feed_forward_length", [96, 192, 192, 192]),
        ("gemma4-shared", "attention.head_count_kv", [2, 1, 2, 1]),
        ("gemma4-shared", "attention.sliding_window_pattern", [False, True, False, True]),
        ("nemotron_h_moe", "expert_used_count", [0, 2, 3, 3]),
        ("lfm2", "attention.sliding_window", 9),
        ("deepseek2", "expert_gating_func", 1),
        ("deepseek2", "expert_group_count", 3),
    ],
)
def test_a_key_that_the_config_cannot_express_is_named(case, key, value, tmp_path):
    made = CASES[case]()
    made.values[key] = value
    assert f"'{made.architecture}.{key}' is" in refusal(made, tmp_path)


@pytest.mark.parametrize(
    ("case", "tensor", "reason"),
    [
        ("gemma4-experts", "rope_freqs", "not that of a proportional RoPE"),
        ("muse-glimmer", "attn_k_norm", "has weights of its own"),
        ("qwen35", "ssm_a$", "a rate of decay is not negative"),
    ],
)
def test_a_tensor_that_no_converter_would_write_is_refused(case, tensor, reason, tmp_path):
    assert reason in refusal(CASES[case]().change(tensor, torch.neg), tmp_path)


@pytest.mark.parametrize(
    ("case", "left_out", "reason"),
    [
        ("qwen35-fused", ("blk.0", "blk.1", "blk.2"), "only the layers that draft"),
        ("deepseek2", ("blk.1.exp_probs_b", "blk.2.exp_probs_b"), "its router is not DeepSeek V3's"),
    ],
)
def test_another_kind_of_file_with_the_same_architecture_is_refused(case, left_out, reason, tmp_path):
    made = CASES[case]()
    made.tensors = {name: tensor for name, tensor in made.tensors.items() if not name.startswith(left_out)}
    assert reason in refusal(made, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_a_key_with_any_value_gives_a_model_or_a_reason(case, tmp_path):
    made = CASES[case]()
    file = made.write(tmp_path / "model.gguf")
    shard = Shard(file.name, file.stat().st_size, partial(file.open, "rb"))
    with shard.open() as stream:
        header = read_header(stream, shard.size)
    stored = locate(header, 0, shard.size)
    layers = made.values["block_count"]
    for key in made.values:
        for value in (None, 0, 1, -1, 7, 2**40, 0.5, "text", [], [0] * layers, [1] * layers, list(range(layers))):
            values = header.metadata | {f"{made.architecture}.{key}": value}
            values = {name: each for name, each in values.items() if each is not None}
            with suppress(ValueError):
                read_network(values, stored, writer.SHAPE["vocab_size"], partial(read_numbers, [shard]))


def test_an_early_file_of_deepseek_v3_gets_its_groups_of_experts(tmp_path, monkeypatch):
    monkeypatch.setattr(deepseek, "V3_LAYERS_AND_EXPERTS", (3, 8))
    monkeypatch.setattr(deepseek, "V3_GROUPS_AND_USED", (4, 2))
    made = converted.deepseek2(is_early=True)
    made.values |= {"expert_group_count": None, "expert_group_used_count": None}
    config = json.loads(Checkpoint(str(made.write(tmp_path / "model.gguf"))).file("config.json").read_text())
    assert (config["n_group"], config["topk_group"]) == (4, 2)
