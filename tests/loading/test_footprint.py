"""What a model is expected to take on a GPU, against what it takes on a pretend one."""

import logging
import weakref
from dataclasses import replace
from unittest import mock

import gguf
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from bentobelt import families, machine
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.gguf import blocks
from bentobelt.errors import StartupError, Unsupported
from bentobelt.generation.drafting import draft_size
from bentobelt.kernels.interface import Capacity
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.sampling import TorchSampler
from bentobelt.loading import backends, building, profiling, sizing, weight_sizes
from bentobelt.loading.loader import Loader
from bentobelt.loading.options import CPU, LoadOptions
from bentobelt.loading.precision import Precision
from bentobelt.quantized import Quantized
from bentobelt.settings import Settings
from tests import tiny
from tests.loading.architectures import ARCHITECTURES
from tests.loading.checks import assert_matches

ON_GPU = LoadOptions(torch.device("cuda"), step_tokens=2048)
GB = 10**9
QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 40960, "dtype": "bfloat16"}
QWEN3_8B = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8, "dtype": "bfloat16"}
QWEN3_SMALL = QWEN3_8B | {"num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072}


@pytest.fixture(autouse=True)
def pretend_gpu(monkeypatch):
    hardware = backends.hardware
    monkeypatch.setattr(backends, "hardware", lambda _: hardware(CPU))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(machine, "free_memory", lambda: 64 * GB)


def config_only(folder, kind, **fields):
    AutoConfig.for_model(kind, architectures=["AnyForCausalLM"], **fields).save_pretrained(folder)
    return Checkpoint(str(folder))


def held_bytes(matrices):
    parts = [part for matrix in set(matrices) for part in matrix.parts]
    return sum(each.nbytes for part in parts for each in vars(part).values() if isinstance(each, torch.Tensor))


@pytest.mark.parametrize("name", blocks.BLOCK_TYPES)
def test_a_gguf_type_is_held_in_the_bytes_that_are_expected_and_near_those_of_its_file(name):
    kind = blocks.BLOCK_TYPES[name]
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    fields = kind.unpack(bytes(8 * 4096 // weights * size))._asdict()
    rows = {key: torch.from_numpy(each.reshape(8, -1).copy()) for key, each in fields.items() if each is not None}
    rows |= {key: rows[key].float() for key in ("scales", "offsets") if key in rows}
    matrix = ReferenceBackend(torch.float16, CPU).matrix(Quantized(**rows, bits=kind.bits))
    assert held_bytes([matrix]) == 8 * (4096 * blocks.held_bits(name) / 8 + 4)
    assert blocks.held_bits(name) <= 1.06 * 8 * size / weights or name in ("Q2_K", "Q3_K")


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are made under it."""

    def __init__(self):
        super().__init__()
        self.alive = {}
        self.peak = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if (address := storage.data_ptr()) not in given:
                self.alive[address] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, address, None)
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"intermediate_size": 4096}),
        ("llama", {"vocab_size": 5000}),
        ("qwen3_5_moe_text", {"moe_intermediate_size": 1024}),
    ],
)
def test_the_largest_step_takes_no_more_than_is_expected_and_no_less_than_half(name, changes, monkeypatch):
    """Kernels are not run, so the results that they would fill are all that they take."""
    jit = pytest.importorskip("triton.runtime.jit")
    from bentobelt.kernels.cuda.backend import TritonBackend

    monkeypatch.setattr(jit.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr("bentobelt.kernels.cuda.products.passes", lambda *_: True)
    model = tiny.build(name, **ARCHITECTURES[name][1] | changes)
    capacity = Capacity(cache_tokens=0, context=512, step_tokens=512, sequences=8, state_slots=1)
    decoder = tiny.tuned(model, TritonBackend(torch.float16, CPU), capacity)
    for function in ("reset_peak_memory_stats", "memory_reserved", "max_memory_reserved"):
        monkeypatch.setattr(torch.cuda, function, lambda _: 0)
    sampler = backends._triton_sampler()
    with PeakBytes() as counted:
        profiling._peak_bytes(decoder, sampler, capacity, CPU)
    options = LoadOptions(step_tokens=512, sequences=8)
    expected = profiling.step_bytes(families.record(model.config), Precision(torch.float16), options)
    assert expected / 2 <= counted.peak <= expected


@pytest.mark.parametrize(("card", "dtype"), [(12, "int4"), (24, "int8"), (24, "auto"), (80, "auto")])
def test_as_many_layers_keep_their_experts_on_the_card_as_fit_beside_the_cache(card, dtype, tmp_path):
    footprint = Loader(config_only(tmp_path, "qwen3_moe", **QWEN3_30B), replace(ON_GPU, dtype=dtype)).footprint
    offload = footprint.offload(card * GB)
    assert (offload is None) == (card == 80)
    context = footprint.fitting_context(card * GB)
    assert context >= 24_000
    if offload:
        assert offload.are_experts
        taken = offload.device_bytes + footprint.working_bytes + context * footprint.cache.token_bytes
        assert 0.85 * card * GB < taken <= card * GB
        assert footprint.need.least < 7 * GB


def test_what_fits_neither_the_card_nor_ram_is_refused_before_any_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 16 * GB)
    monkeypatch.setattr(sizing, "free_bytes", lambda _: 12 * GB)
    checkpoint = config_only(tmp_path, "qwen3_moe", **QWEN3_30B)
    with pytest.raises(
        StartupError, match=r"61.1 GB in bfloat16.* even with 13.3 GB of them in RAM: with --dtype int4"
    ):
        Loader(checkpoint, ON_GPU).load()
    with pytest.raises(StartupError, match=r"with cpu_layers 48, its weights take 58.0 GB of RAM, and 16.0 GB are"):
        Loader(checkpoint, replace(ON_GPU, cpu_layers=48)).load()


def test_the_setting_says_how_many_layers_are_in_ram(tmp_path):
    checkpoint = config_only(tmp_path, "qwen3", **QWEN3_8B)
    offload = Loader(checkpoint, replace(ON_GPU, cpu_layers=3)).footprint.offload(80 * GB)
    assert str(offload).startswith("the matrices of its first 3 of 36 layers are in RAM (1.2 GB)")
    with pytest.raises(Unsupported, match="leaves no room"):
        Loader(checkpoint, replace(ON_GPU, cpu_layers=0)).footprint.offload(12 * GB)


def test_a_draft_model_with_a_large_cache_fits_beside_the_model(tmp_path):
    """Qwen3-0.6B's tokens take 78% as much as Qwen3-8B's."""
    draft = config_only(tmp_path / "small", "qwen3", **QWEN3_SMALL)
    with mock.patch("bentobelt.generation.drafting._draft_checkpoint", return_value=draft):
        options = replace(ON_GPU, draft=draft_size(Settings(), ON_GPU))
    main = Loader(config_only(tmp_path / "main", "qwen3", **QWEN3_8B), options).footprint
    small = Loader(draft, ON_GPU).footprint
    spare = 80 * GB - main.weight_bytes - main.working_bytes
    tokens = sizing.capacity(main.cache, main.context, options, spare, is_profiled=True).cache_tokens
    taken = small.weight_bytes + small.working_bytes + tokens * (main.cache.token_bytes + small.cache.token_bytes)
    assert 0.85 * spare < taken <= spare


@pytest.mark.parametrize(
    ("kind", "stored", "has_bfloat16", "expected"),
    [
        ("gemma3_text", "float16", True, "bfloat16"),
        ("gemma3_text", "bfloat16", False, "float32"),
        ("llama", "float16", True, "float16"),
        ("llama", "bfloat16", False, "float16"),
    ],
)
def test_gemma_never_runs_in_float16_on_a_gpu(kind, stored, has_bfloat16, expected, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bfloat16)
    checkpoint = config_only(tmp_path, kind, dtype=stored)
    assert Loader(checkpoint, ON_GPU).precision == expected
    if kind != "llama":
        with pytest.raises(StartupError, match="overflow dtype float16"):
            Loader(checkpoint, replace(ON_GPU, dtype="float16"))


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_model_over_the_card_is_cut_with_no_flag_and_answers_as_it_should(dtype, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "bentobelt")
    changes = {"num_hidden_layers": 4, "mlp_only_layers": [], "num_experts": 8, "moe_intermediate_size": 2048}
    model = tiny.build("qwen3_moe", **ARCHITECTURES["qwen3_moe"][1] | changes)
    options = replace(ON_GPU, dtype=dtype, step_tokens=128, sequences=3, cache_tokens=512)
    loader = Loader(Checkpoint(str(tiny.save(model, tmp_path))), options)
    total = loader.footprint.working_bytes + int(0.7 * loader.footprint.weight_bytes)
    card = ReferenceBackend(torch.float32, CPU)
    on_card = []
    monkeypatch.setattr(card, "matrix", lambda *a, make=card.matrix, **k: on_card.append(make(*a, **k)) or on_card[-1])
    monkeypatch.setattr(sizing, "free_bytes", lambda _: total - held_bytes(on_card))
    monkeypatch.setattr(backends, "checked_backend", lambda *_: card)
    monkeypatch.setattr(backends, "sampler", lambda *_: TorchSampler())
    monkeypatch.setattr(building, "WeightCheck", lambda *_: mock.Mock())
    monkeypatch.setattr(profiling, "_peak_bytes", lambda *_: 0)
    loaded = loader.load()
    assert "the experts of its first 2 of 4 layers are in RAM" in caplog.text
    assert 0.98 < held_bytes(on_card) / loader.footprint.offload(total).device_bytes < 1.02
    if dtype == "float32":
        assert_matches(loaded.decoder, model)


def test_a_quantized_checkpoints_size_goes_to_its_dense_matrices_before_its_experts(tmp_path):
    """As in NVFP4 checkpoints, whose attention is left in 16 bits."""
    modules = families.record(AutoConfig.for_model("qwen3_moe", **QWEN3_30B)).modules
    stored = sum(each.size * (4.5 if each.experts else 16) for each in modules) // 8
    checkpoint = config_only(
        tmp_path, "qwen3_moe", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"}
    )
    with mock.patch.object(Checkpoint, "stored_bytes", return_value=stored):
        bits = weight_sizes.stored_bits(modules, checkpoint, other_bytes=0)
    assert {(bool(each.experts), round(own, 1)) for each, own in bits.items()} == {(False, 16), (True, 5)}
