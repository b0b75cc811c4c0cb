import json
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.entrypoints.convert.converters.modelopt import ModelOptConverter
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from bentobelt.checkpoints.safetensors import gptq
from bentobelt.checkpoints.safetensors.codes import unpack
from bentobelt.checkpoints.safetensors.reader import open_weights
from bentobelt.checkpoints.safetensors.schemes import read_scheme
from bentobelt.errors import StartupError
from bentobelt.quantized import Quantized, as_floats, join_alike
from tests import tiny
from tests.checkpoints.safetensors import writers

QUERY = "model.layers.0.self_attn.q_proj"
LINEAR = ["Linear"]
GROUPS_OF_32 = {"num_bits": 4, "strategy": "group", "group_size": 32}
COMPRESSED = {
    "packed": [(GROUPS_OF_32, LINEAR)],
    "packed with zero points": [(GROUPS_OF_32 | {"symmetric": False}, LINEAR)],
    "packed across words": [(GROUPS_OF_32 | {"num_bits": 3, "symmetric": False}, LINEAR)],
    "packed by channel": [({"num_bits": 8, "strategy": "channel", "symmetric": False}, LINEAR)],
    "packed by tensor": [({"num_bits": 6, "strategy": "tensor", "symmetric": False}, LINEAR)],
    "float blocks": [({"type": "float", "strategy": "block", "block_structure": [16, 32]}, LINEAR)],
    "mixed": [(GROUPS_OF_32, ["re:.*(q|up)_proj"]), ("FP8_DYNAMIC", ["re:.*k_proj"]), ("W8A16", ["re:.*nothing"])],
    "embedding": [(GROUPS_OF_32, ["Linear", "Embedding"])],
} | {preset: [(preset, LINEAR)] for preset in ("W8A8", "FP8", "FP8_DYNAMIC", "NVFP4A16", "MXFP4A16", "MXFP8A16")}


@contextmanager
def opened(folder):
    def read_json(name):
        return json.loads((folder / name).read_text()) if (folder / name).exists() else None

    with open_weights(sorted(folder.glob("*.safetensors")), read_scheme(read_json)) as weights:
        yield weights


def read_all(folder):
    with opened(folder) as weights:
        return {name: weights.get(name) for name in weights.keys()}  # noqa: SIM118


def assert_holds(folder, model):
    """Returns a matrix as it was read."""
    found = read_all(folder)
    floats = {name: as_floats(weight) for name, weight in found.items()}
    torch.testing.assert_close(floats, dict(model.state_dict()), atol=1e-6, rtol=1e-5)
    return found[f"{QUERY}.weight"]


def test_floats_are_read_from_shards_with_no_file_left_mapped(tmp_path):
    model = writers.build().bfloat16()
    tiny.save(model, tmp_path, max_shard_size="50KB")
    with opened(tmp_path) as weights:
        found = {name: weights.get(name) for name in weights.keys()}  # noqa: SIM118
        assert weights.get("absent.weight") is None
        if Path("/proc/self/maps").exists():
            assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(found, dict(model.state_dict()), atol=0, rtol=0)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("count", [1, 37, 64])
def test_unpacking_undoes_the_librarys_packing(bits, count):
    codes = torch.randint(2**bits, (3, count), generator=torch.Generator().manual_seed(0))
    assert unpack(writers.pack(codes, bits), bits, count).tolist() == codes.tolist()


@pytest.mark.parametrize("groups", COMPRESSED)
def test_what_compressed_tensors_writes_is_read_as_it_rounded_it(tmp_path, groups):
    model = writers.build("qwen2")
    writers.compressed(model, tmp_path, *COMPRESSED[groups], ignore=["lm_head", "re:.*1.mlp.down_proj"])
    assert isinstance(assert_holds(tmp_path, model), Quantized)


def test_compressed_tensors_columns_may_belong_to_groups_in_any_order(tmp_path):
    """Its older versions wrote this, as actorder "group"."""
    model = writers.build()
    writers.compressed(model, tmp_path, *COMPRESSED["packed with zero points"])
    order = torch.randperm(64)
    model.get_submodule(QUERY).weight.copy_(model.get_submodule(QUERY).weight[:, order])

    def shuffle(tensors):
        codes = unpack(tensors[f"{QUERY}.weight_packed"], 4, 64).long()
        tensors[f"{QUERY}.weight_packed"] = writers.pack(codes[:, order], 4)
        tensors[f"{QUERY}.weight_g_idx"] = (order // 32).int()

    writers.edit_tensors(tmp_path, shuffle)
    assert assert_holds(tmp_path, model).transform


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"group_size": -1},
        {"sym": False, "desc_act": True},
        {"sym": False, "quantizer": "gptqmodel:2.2.0"},
        {"sym": False, "checkpoint_format": "gptq_v2"},
        {"group_size": 64, "desc_act": True},  # the last group of a row of 96 is short
    ],
)
def test_gptq_is_read(tmp_path, bits, options):
    model = writers.build(num_hidden_layers=1)
    writers.rewritten(model, tmp_path, *writers.gptq(bits, **options))
    query = assert_holds(tmp_path, model)
    assert query.bits == max(bits, 4)
    assert (query.offsets is None) == options.get("sym", True)


def test_matrices_with_the_same_order_can_be_joined(tmp_path):
    found = read_all(writers.rewritten(writers.build(), tmp_path, *writers.gptq(desc_act=True)))
    assert found[f"{QUERY}.weight"].transform
    assert len(join_alike([found[f"{QUERY}.weight"], found["model.layers.0.self_attn.k_proj.weight"]])) == 1


def test_a_gptq_zero_point_of_0_has_borrowed_from_its_neighbour():
    stored = torch.tensor([[0x98765430 - 0x11111111 - 2**32]], dtype=torch.int32)
    assert gptq._raised_zeros(stored, 4, 8, False).tolist() == [[0, 3, 4, 5, 6, 7, 8, 9]]


def test_groups_too_small_for_the_kernels_become_floats(tmp_path):
    model = writers.build()
    writers.rewritten(model, tmp_path, *writers.gptq(group_size=8, sym=False, desc_act=True))
    assert isinstance(assert_holds(tmp_path, model), torch.Tensor)


def test_awq_is_read_as_compressed_tensors_converts_it(tmp_path):
    model = writers.build()
    writers.rewritten(model, tmp_path, *writers.awq())
    assert_holds(tmp_path, model)
    convert(tmp_path, AutoAWQConverter(group_size=32))
    assert_holds(tmp_path, model)


def convert(folder, converter):
    writers.edit_tensors(folder, converter.process)
    described = converter.update_config(None).model_dump(mode="json")
    writers.edit_json(folder / "config.json", quantization_config=described)


def test_modelopts_nvfp4_is_read_as_compressed_tensors_converts_it(tmp_path):
    def write(weight):
        outputs, inputs = weight.shape
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        scales = (torch.rand(outputs, inputs // 16) * 400).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": torch.tensor(1e-4)}, weight

    writers.rewritten(writers.build(), tmp_path, write, {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4"})
    found = read_all(tmp_path)[f"{QUERY}.weight"]
    convert(tmp_path, ModelOptConverter(quant_algo="W4A16_NVFP4", targets=["re:.*_proj"]))
    torch.testing.assert_close(found.dequantize(), read_all(tmp_path)[f"{QUERY}.weight"].dequantize())


@pytest.mark.parametrize(
    ("write", "described"),
    [
        (writers.fp8(shape=()), {"quant_method": "fp8", "activation_scheme": "static"}),
        (writers.fp8((1, 0)), {"quant_method": "fbgemm_fp8"}),
        (writers.fp8((48, 64), "weight_scale_inv"), {"quant_method": "fp8", "weight_block_size": [48, 64]}),
        (writers.fp8((1, 0), shape=-1), {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}),
    ],
)
def test_fp8_is_read(tmp_path, write, described):
    model = writers.build()
    writers.rewritten(model, tmp_path, write, described)
    assert assert_holds(tmp_path, model).bits == 8


def test_fp8_blocks_are_read_as_transformers_reads_them(tmp_path):
    described = FineGrainedFP8Config(weight_block_size=(16, 32)).to_dict()
    writers.rewritten(writers.build("qwen3"), tmp_path, writers.fp8((16, 32), "weight_scale_inv"), described)
    stored = load_file(tmp_path / "model.safetensors")
    theirs = Fp8Dequantize(None).convert({leaf: stored[f"{QUERY}.{leaf}"] for leaf in ("weight", "weight_scale_inv")})
    torch.testing.assert_close(read_all(tmp_path)[f"{QUERY}.weight"].dequantize(), theirs["weight"])


def test_gpt_oss_experts_are_read_as_transformers_reads_them(tmp_path):
    torch.manual_seed(0)
    stored = {"experts.down_proj_bias": torch.randn(3, 5)}
    for projection in ("gate_up_proj", "down_proj"):
        stored[f"experts.{projection}_blocks"] = torch.randint(256, (3, 5, 2, 16), dtype=torch.uint8)
        stored[f"experts.{projection}_scales"] = torch.randint(120, 130, (3, 5, 2), dtype=torch.uint8)
    save_file(stored, tmp_path / "model.safetensors")
    writers.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    found = read_all(tmp_path)
    assert found.pop("experts.down_proj_bias").equal(stored["experts.down_proj_bias"])
    assert len(found) == 6
    for name, weight in found.items():
        _, expert, projection, _ = name.split(".")
        theirs = convert_moe_packed_tensors(*(stored[f"experts.{projection}_{kind}"] for kind in ("blocks", "scales")))
        assert weight.dequantize().equal(theirs[int(expert)].T.float())


WRITERS = {
    "awq": lambda model, folder: writers.rewritten(model, folder, *writers.awq()),
    "gptq": lambda model, folder: writers.rewritten(model, folder, *writers.gptq(desc_act=True)),
    "fp8": lambda model, folder: writers.rewritten(model, folder, writers.fp8((1, 0)), {"quant_method": "fp8"}),
    "packed": lambda model, folder: writers.compressed(model, folder, *COMPRESSED["packed with zero points"]),
    "nvfp4": lambda model, folder: writers.compressed(model, folder, *COMPRESSED["NVFP4A16"]),
}
DAMAGE = {
    "cut": lambda tensor: tensor[:-1],
    "emptied": lambda tensor: tensor[:0],
    "stacked": lambda tensor: torch.stack([tensor, tensor]),
    "retyped": lambda tensor: tensor.float().short(),
    "lost": lambda tensor: None,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_damage_to_any_tensor_of_a_matrix_is_named_or_shows_in_its_shape(tmp_path, writer):
    WRITERS[writer](writers.build(num_hidden_layers=1), tmp_path)
    whole = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    own = {name: tensor for name, tensor in whole.items() if name.startswith(QUERY) and "input_" not in name}
    unnoticed = []
    for name in own:
        for damage, change in DAMAGE.items():
            tensors = own | {name: change(own[name])}
            save_file({key: each for key, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
            try:
                if read_all(tmp_path)[f"{QUERY}.weight"].shape == (64, 64):
                    unnoticed.append((name, damage))
            except StartupError as error:
                assert QUERY in str(error)  # noqa: PT017
    assert unnoticed == []


@pytest.mark.parametrize(
    ("writer", "name", "tensor", "cause"),
    [
        ("fp8", f"{QUERY}.weight", torch.full((64, 64), torch.nan).to(torch.float8_e4m3fn), "weight that is NaN"),
        ("fp8", f"{QUERY}.weight", torch.ones(64, 64).to(torch.float8_e5m2), "weight in F8_E5M2"),
        ("fp8", f"{QUERY}.weight", torch.ones(64, 64), "weight in F32"),
        ("fp8", f"{QUERY}.weight_scale", torch.full((64, 1), torch.inf), "weight_scale that is not finite"),
        ("fp8", f"{QUERY}.pre_quant_scale", torch.ones(64), "'pre_quant_scale', which is not supported"),
        ("fp8", "experts.down_proj", torch.ones(2, 2, 2).to(torch.float8_e4m3fn), "'down_proj' in F8_E4M3"),
        ("gptq", f"{QUERY}.g_idx", torch.arange(64), "names a group with no scale"),
        ("awq", "model.layers.0.mlp.act.scales", torch.ones(96), "an activation with scales"),
        ("awq", "odd\n\x1b[2Jname.qweight", torch.ones(1), r"'odd\\n\\x1b\[2Jname'"),
    ],
)
def test_a_tensor_that_would_change_the_answer_is_refused(tmp_path, writer, name, tensor, cause):
    WRITERS[writer](writers.build(num_hidden_layers=1), tmp_path)
    writers.edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensor}))
    with pytest.raises(StartupError, match=cause):
        read_all(tmp_path)


def test_a_file_that_is_cut_short_is_refused_before_or_while_it_is_read(tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({"weight": torch.ones(100)}, file)
    with opened(tmp_path) as weights:
        file.write_bytes(file.read_bytes()[:-1])
        with pytest.raises(StartupError, match="cut short"):
            weights.get("weight")
    with pytest.raises(StartupError, match=r"model\.safetensors is damaged"):
        read_all(tmp_path)
