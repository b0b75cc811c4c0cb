import re

import pytest
import torch
from safetensors.torch import load_file

from bentobelt.errors import Unsupported
from bentobelt.hf import assembly
from bentobelt.kernels.reference.products import TorchProducts
from bentobelt.quantized import Quantized, as_floats
from tests import tiny as models
from tests.loading.architectures import ARCHITECTURES, EXPERTS

CPU = torch.device("cpu")
PRODUCTS = TorchProducts(torch.float32, CPU)
(TEXT,) = models.texts(20)
UNLISTED = {
    "diffllama": {},  # makes some parameters off the meta device
    "olmo": {},  # has no parameter but its matrices
    "rwkv": {"rescale_every": 1, "head_dim": None},  # divides its weights in place
    "qwen3_moe/relu": {"num_experts": 4, "hidden_act": "relu", **EXPERTS},
    "llama4_text/relu": ARCHITECTURES["llama4_text"][1] | {"hidden_act": "relu"},
}


def build(name, **changes):
    fields = UNLISTED[name] if name in UNLISTED else ARCHITECTURES[name][1]
    return models.build(name.partition("/")[0], **fields | changes)


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return load_file(folder / "model.safetensors")


def assembled(model, weights, made=None):
    def make(stored):
        if made is not None:
            made.append(stored)
        return PRODUCTS.matrix(*stored.read(), bias=stored.bias, gate=stored.gate)

    return assembly.assemble(model.config, weights, PRODUCTS, make, torch.float32, CPU, attn_implementation="eager")


def assert_same(ours, model):
    torch.testing.assert_close(models.reference(ours, TEXT), models.reference(model, TEXT), atol=1e-4, rtol=0)


def quantize(matrix):
    scales = matrix.abs().amax(1, keepdim=True) / 7
    return Quantized((matrix / scales + 8).round().to(torch.uint8), bits=4, scales=scales, zero=8)


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "gemma", "falcon", "mixtral", "gpt_oss", "jamba", *UNLISTED])
def test_an_assembled_or_adopted_model_matches_transformers_with_its_matrices_packed(name, tmp_path):
    model = build(name)
    weights = saved(model, tmp_path)
    adopted = assembly.adopt(model, PRODUCTS, lambda stored: PRODUCTS.matrix(*stored.read(), gate=stored.gate), CPU)
    for ours in (assembled(model, weights), adopted):
        floats = sum(parameter.numel() for key, parameter in ours.named_parameters() if "wpe" not in key)
        assert floats < 0.15 * model.num_parameters()
        assert (ours.dtype, ours.device) == (torch.float32, CPU)
        assert_same(ours, build(name))
    assert_same(model, build(name))


def test_files_without_the_base_models_prefix_load(tmp_path):
    model = build("gpt2")
    weights = saved(model.transformer, tmp_path)
    assert "wte.weight" in weights
    assert_same(assembled(model, weights), model)


def test_experts_that_are_stored_stacked_load():
    model = build("mixtral")
    assert_same(assembled(model, model.state_dict()), model)


@pytest.mark.parametrize("name", ["gpt2", "mixtral", "qwen2_moe", "mamba"])
def test_any_matrix_may_be_quantized_even_one_that_is_kept_as_floats(name, tmp_path):
    model = build(name)
    weights = saved(model, tmp_path)
    floats = dict(weights)
    for key, weight in floats.items():
        if weight.ndim == 2 and key.endswith(".weight"):
            is_conv1d = ".c_" in key
            weights[key] = quantize(weight.T if is_conv1d else weight)
            floats[key] = as_floats(weights[key]).T if is_conv1d else as_floats(weights[key])
    reference = type(model).from_pretrained(None, config=model.config, state_dict=floats)
    assert_same(assembled(model, weights), reference)


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("gpt_oss", lambda both: {"gate_up_proj": both}),
        ("gpt_oss", lambda both: {"gate_proj": both[::2], "up_proj": both[1::2]}),
        ("llama4_text", lambda both: dict(zip(("gate_proj", "up_proj"), both.chunk(2), strict=True))),
    ],
)
def test_experts_that_a_quantizer_took_apart_load(name, cut):
    model = build(name)
    weights = {}
    for key, weight in model.state_dict().items():
        module, _, stack = key.rpartition(".")
        if stack not in ("gate_up_proj", "down_proj"):
            weights[key] = weight
            continue
        for expert, transposed in enumerate(weight):
            quantized = quantize(transposed.T)
            transposed.copy_(quantized.dequantize().T)
            parts = {stack: torch.arange(len(transposed.T))}
            if stack == "gate_up_proj":
                parts = cut(parts[stack])
            weights |= {f"{module}.{expert}.{part}.weight": quantized[rows] for part, rows in parts.items()}
    assert_same(assembled(model, weights), model)


@pytest.mark.parametrize("stored", [["model.embed_tokens.weight"], ["lm_head.weight"], None])
def test_a_tied_head_and_its_embedding_are_one_table(stored):
    model = build("gemma")
    weights = model.state_dict()
    for name in {"model.embed_tokens.weight", "lm_head.weight"} - set(stored or weights):
        del weights[name]
    made = []
    assert_same(assembled(model, weights, made), model)
    assert sum(matrix.is_table for matrix in made) == 1
    assert len({matrix.name for matrix in made}) == len(made)


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it():
    model = build("gemma", tie_word_embeddings=False)
    assert_same(assembled(build("gemma"), model.state_dict()), model)


@pytest.mark.parametrize("ending", ["1.self_attn.q_proj.weight", "experts.3.w3.weight", "model.norm.weight"])
def test_a_weight_that_is_missing_or_of_the_wrong_shape_is_named(ending, tmp_path):
    model = build("mixtral")
    weights = saved(model, tmp_path)
    name = next(name for name in weights if name.endswith(ending))
    with pytest.raises(Unsupported, match=f"no {re.escape(name)} of shape"):
        assembled(model, weights | {name: weights[name][1:]})
    del weights[name]
    with pytest.raises(assembly.Unmapped, match=f"lack the weight .*{ending}"):
        assembled(model, weights)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_codes_without_their_scales_are_not_taken_for_weights(dtype):
    model = build("phi")
    weights = model.state_dict()
    name = "model.layers.0.mlp.fc1.weight"
    with pytest.raises(Unsupported, match=f"{name} is quantized"):
        assembled(model, weights | {name: weights[name].to(dtype)})
