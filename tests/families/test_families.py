"""Every family, on every backend, against transformers."""

import copy
import functools
import math
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from bentobelt import families
from bentobelt.checkpoints.naming import family_name
from bentobelt.graph.nodes import Rope
from bentobelt.hf import tiny_model
from bentobelt.kernels.interface import Capacity
from bentobelt.loading import backends, probe
from bentobelt.loading.rounding import rounded
from tests import tiny
from tests.cases import interpreted, sampled
from tests.kernels.backends import ON_GPU, backend_named
from tests.loading.architectures import ARCHITECTURES

CAPACITY = Capacity(cache_tokens=512, context=128, step_tokens=128, sequences=3, state_slots=4)
ENTRIES = {name: changes for name, (path, changes) in ARCHITECTURES.items() if path == "tuned"}
CONFIGS = list(families.FAMILIES | ENTRIES)
TEXTS = tiny.texts(44, 3)
PROMPTS = [43, 2]
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
USUAL_ON_TRITON = {
    torch.float32: ["llama", "gemma2", "gemma4_text", "gpt_oss", "qwen3_next", "nemotron_h", "lfm2", "deepseek_v3"],
    torch.float16: ["qwen3", "gpt_oss", "granitemoehybrid", "glm4_moe_lite"],
}
OUTLIER = 60
WAY_OUT = r"model\.layers\..*(down|out|o)_proj\.weight"

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the rows that pad a graph


def with_each_kind_of_layer(kind):
    """The changes for a family that has no entry: a layer of each kind that it has, and each with a RoPE of its own."""
    default = AutoConfig.for_model(kind)
    layer_types = list(dict.fromkeys(getattr(default, "layer_types", None) or []))
    changes = {"num_hidden_layers": 4, "sliding_window": 9}
    if len(layer_types) > 1:
        changes |= {"num_hidden_layers": len(layer_types), "layer_types": layer_types}
    if layer_types and set(layer_types) <= set(default.rope_parameters):
        changes["rope_parameters"] = {
            name: default.rope_parameters[name] | {"rope_theta": 30.0 ** (index + 1)}
            for index, name in enumerate(layer_types)
        }
    return changes


@functools.cache
def with_outliers(name):
    """As in real models, a few dims of the residual are far larger than the rest, and so is one weight of each norm."""
    kind = name.partition("/")[0]
    model = tiny.build(kind, **ENTRIES.get(name) or with_each_kind_of_layer(kind))
    model.get_input_embeddings().weight[::3, 5] *= OUTLIER
    way_out = next(weight for key, weight in model.named_parameters() if re.search(WAY_OUT, key))
    way_out[11] *= OUTLIER
    for key, weight in model.named_parameters():
        if "layernorm" in key and len(weight) == tiny.SHAPE["hidden_size"]:
            weight[7] *= 8
    return model


def logits_of(model):
    return torch.cat([tiny.reference(model, text) for text in TEXTS])


def error(found, expected):
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())


def on_each_backend(name, *others, usual_on_triton):
    yield name, "reference", *others
    yield name, "cpu", *others
    yield interpreted(name, "triton", *others, usual=usual_on_triton)


def test_the_families_that_are_usually_interpreted_have_every_operation():
    def operations(names):
        programs = [families.record(with_outliers(name).config.get_text_config()) for name in names]
        return {type(value) for program in programs for value in program.values}

    assert operations(USUAL_ON_TRITON[torch.float32]) == operations(CONFIGS)


@pytest.mark.parametrize(
    ("name", "backend", "dtype"),
    [
        case
        for name in CONFIGS
        for dtype in DTYPES
        for case in on_each_backend(name, dtype, usual_on_triton=name in USUAL_ON_TRITON.get(dtype, ()))
    ],
    ids=str,
)
def test_a_family_matches_transformers(name, backend, dtype):
    """In 16 bits, it may err a little more than transformers does in the same dtype, as chance has it."""
    if backend == "triton" and not ON_GPU and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter has no bfloat16")
    model = with_outliers(name)
    decoder = tiny.tuned(model, backend_named(backend, dtype, graphs=ON_GPU), CAPACITY)
    found = torch.cat(tiny.chunked_logits(decoder, TEXTS, 42, PROMPTS))
    expected = logits_of(model)
    if dtype == torch.float32:
        torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)
    else:
        assert found.isfinite().all()
        assert error(found, expected) < 2.5 * error(logits_of(copy.deepcopy(model).to(dtype)), expected)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *on_each_backend("glm4_moe_lite", usual_on_triton=True),
        *on_each_backend("gemma4_text", usual_on_triton=False),
        *on_each_backend("gpt_oss", usual_on_triton=False),
    ],
)
def test_a_family_stays_close_with_weights_and_a_cache_of_8_bits(name, backend):
    """These have a latent cache, caches that layers share, and experts with biases."""
    model = tiny.build(name, **ENTRIES[name])
    kernels = backend_named(backend, graphs=ON_GPU)

    def make(stored):
        parts = stored.read() if stored.is_exact else rounded(stored.read(), 8)
        return kernels.matrix(*parts, bias=stored.bias, gate=stored.gate, experts=stored.experts)

    decoder = tiny.tuned(model, kernels, replace(CAPACITY, int8_cache=True), make)
    assert error(torch.cat(tiny.chunked_logits(decoder, TEXTS, 42, PROMPTS)), logits_of(model)) < 0.08


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4_text/experts", "gpt_oss", "granitemoehybrid"])
def test_on_the_cpu_a_long_text_has_the_same_bits_however_it_is_cut(name):
    """One expert then gets more rows than a band holds, and a latent cache has more than is turned at once."""
    model = with_outliers(name)
    decoder = tiny.tuned(model, backend_named("cpu", torch.float16), Capacity(2048, 512, 1024, 2, state_slots=4))
    long, short = tiny.texts(500, 70)
    (whole,) = tiny.chunked_logits(decoder, [long], 500)
    assert tiny.chunked_logits(decoder, [long, short], 37, [480, 3])[0].equal(whole)
    assert error(whole, tiny.reference(model, long)) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", sampled(["qwen3_5_moe_text", "deepseek_v3"]))
def test_experts_and_recurrent_layers_run_in_graphs(name):
    model = with_outliers(name)
    decoder = tiny.tuned(model, backend_named("triton"), replace(CAPACITY, step_tokens=8))
    texts = tiny.texts(6, 4)
    for text, logits in zip(texts, tiny.chunked_logits(decoder, texts, 3, [5, 2]), strict=True):
        torch.testing.assert_close(logits, tiny.reference(model, text), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", sampled(CONFIGS, 8))
def test_the_program_of_a_gpus_self_check_runs(name):
    program = tiny_model.program(with_outliers(name).config.get_text_config())
    decoder = backends.on_random_weights(program, backend_named("reference"), probe.CAPACITY)
    assert probe.mixed_logits(decoder).isfinite().all()


@pytest.mark.parametrize("name", CONFIGS)
def test_a_program_uses_just_the_weights_that_transformers_has(name):
    model = with_outliers(name)
    program = families.record(model.config.get_text_config())
    sizes = [module.outputs * module.inputs * (module.experts or 1) for module in program.modules]
    vectors = [norm.size for norm in program.norms if norm.name] + [
        math.prod(each.shape) for each in program.parameters
    ]
    stored = {weight.data_ptr(): (key, weight) for key, weight in model.state_dict().items()}.values()
    named = {each.name for each in program.parameters}
    theirs = [
        weight.numel()
        for key, weight in stored
        if not re.search("vis|bias", key) or family_name(key) in named  # a linear layer's bias is not named
    ]
    assert sum(sizes) + sum(vectors) == sum(theirs)
    assert sum(program.weight_counts) == sum(sizes)


def test_each_layer_declares_its_own_window():
    assert [cache.window for cache in families.record(with_outliers("qwen2").config).caches] == [0, 9]


def test_the_program_of_a_gpus_self_check_has_each_kind_of_layer_and_no_more():
    layers = tiny_model.program(AutoConfig.for_model("smollm3")).layers
    assert [isinstance(layer.inputs[0], Rope) for layer in layers] == [True, True, True, False]
