import subprocess
import sys

import pytest

from bentobelt.checkpoints.safetensors.schemes import read_scheme

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}


def compressed(weights=None, **fields):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 128} | (weights or {})}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": group}} | fields


def transform(location):
    return {"config_groups": {"R": {"type": "hadamard", "apply": [{"targets": ["Linear"], "location": location}]}}}


def scheme_of(described):
    return read_scheme({"config.json": {"quantization_config": described}}.get)


@pytest.mark.parametrize(
    ("files", "label"),
    [
        ({"config.json": {"text_config": {"quantization_config": GPTQ}}}, "GPTQ"),
        ({"config.json": {"compression_config": compressed()}}, "compressed-tensors"),
        ({"quantize_config.json": {"bits": 4, "group_size": 128, "desc_act": False}}, "GPTQ"),
        ({"quant_config.json": {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}}, "AWQ"),
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}}, "ModelOpt FP8"),
    ],
)
def test_a_scheme_is_found_wherever_its_writer_puts_it(files, label):
    assert read_scheme(files.get).label == label


@pytest.mark.parametrize("described", [None, {"quant_method": "bitsandbytes"}, {"group_size": 64, "bits": 4}])
def test_floats_and_other_methods_have_no_scheme(described):
    assert scheme_of(described) is None


def test_gptqs_own_file_tells_the_version_if_the_config_does_not():
    files = {"config.json": {"quantization_config": GPTQ}}
    assert read_scheme(files.get).has_lowered_zeros
    files["quantize_config.json"] = {"checkpoint_format": "gptq_v2"}
    assert not read_scheme(files.get).has_lowered_zeros


def test_gptq_may_give_some_modules_other_bits_and_groups():
    scheme = scheme_of(GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 32}, "-:.*gate": {}}})
    assert set(scheme.bits) == {4, 8}
    assert set(scheme.blocks) == {(1, 128), (1, 32)}


def test_sparsity_and_transforms_that_are_already_in_the_weights_are_harmless():
    described = compressed(sparsity_config={"format": "dense"}, transform_config=transform("weight_input"))
    assert scheme_of(described) == scheme_of(compressed())


@pytest.mark.parametrize(
    ("described", "cause"),
    [
        ({"quant_method": "awq", "version": "gemv"}, "AWQ with version 'gemv'"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, "bits 8"),
        (GPTQ | {"is_marlin_format": True}, "marlin"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "bitblas"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"bits": "4"}, "bits '4'"),
        (GPTQ | {"group_size": 0}, "no size"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "no size"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(format="dense"), "dense"),
        (compressed({"type": "codebook"}), "codebook"),
        (compressed({"type": "float", "num_bits": 6}), "num_bits 6"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config=transform("input")), "a transform at 'input'"),
        (compressed(config_groups=["W4A16"]), "malformed"),
        ("awq", "malformed"),
    ],
)
def test_what_we_cannot_honour_is_refused_by_name(described, cause):
    with pytest.raises(ValueError, match=cause):
        scheme_of(described)


@pytest.mark.slow
def test_reading_a_scheme_imports_no_torch():
    program = "import sys, bentobelt.checkpoints.safetensors.schemes; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
