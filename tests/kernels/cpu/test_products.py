import platform
from dataclasses import replace

import pytest
import torch
from llvmlite import binding, ir
from torch.nn import functional

from bentobelt.graph import ops
from bentobelt.kernels.cpu import instructions as cpu_instructions
from bentobelt.kernels.cpu import isa, native
from bentobelt.kernels.cpu.backend import CpuBackend
from bentobelt.kernels.cpu.quantized import dots, packing
from bentobelt.kernels.cpu.quantized.emitter import Emitter, Tile
from bentobelt.kernels.cpu.vectors import Vectors
from bentobelt.quantized import Quantized
from tests.kernels import quantized_weights, running
from tests.kernels.quantized_weights import FORMS, exact

OUTPUTS = 45  # no multiple of a panel's width
ACTIVATIONS = {"silu": functional.silu, "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh")}


@pytest.fixture(scope="module")
def products():
    return CpuBackend(torch.float32, threads=2)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def whole_numbers(rows, inputs):
    """Rounding to 8 bits leaves these as they are, in any order: every 16 have a 127."""
    x = torch.randint(-127, 128, (rows, inputs), generator=torch.Generator().manual_seed(1)).float()
    x[:, ::16] = 127
    return x


def assert_near(found, expected, share):
    assert (found - expected).abs().max() <= share * expected.abs().max()


@pytest.mark.parametrize("form", FORMS)
def test_a_product_differs_from_the_exact_one_only_by_the_rounding_of_its_inputs(products, form):
    weight = quantized_weights.random(OUTPUTS, **FORMS[form])
    matrix = products.matrix(weight)
    x = whole_numbers(29, weight.shape[1])
    assert_near(products.multiply(x, matrix), x.double() @ exact(weight).T, 1e-2 if weight.transform else 1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_a_tables_rows_are_the_publishers_weights(products, form):
    weight = quantized_weights.random(OUTPUTS, **FORMS[form])
    tokens = torch.tensor([44, 0, 17, 32, 17])
    assert_near(products.lookup(tokens, products.matrix(weight)), exact(weight)[tokens], 1e-6)
    assert_near(weight.dequantize(), exact(weight), 1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_variant_gives_a_row_the_same_bits_beside_any_others(products, form):
    weight = quantized_weights.random(OUTPUTS, **FORMS[form])
    matrix = products.matrix(weight, weight, bias=noise(2 * OUTPUTS), gate="silu")
    x = noise(211, weight.shape[1])
    x[5] = torch.nan
    x[6, 3] = torch.inf
    x[7] = 0
    together = products.multiply(x, matrix)
    assert (~together.isfinite().all(1)).nonzero().flatten().tolist() == [5, 6]
    for count in range(1, dots.MAX_ROWS + 3):
        assert torch.equal(products.multiply(x[-count:], matrix), together[-count:])


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_levels_and_inputs_overflow_nothing(products, bits, sign):
    codes = torch.full((1, 64), 2**bits - 1, dtype=torch.uint8)
    matrix = products.matrix(Quantized(codes, bits, scales=torch.ones(1, 2)))
    for rows in (1, dots.MAX_ROWS):
        found = products.multiply(torch.full((rows, 64), sign * 127.0), matrix)
        assert found.flatten().tolist() == [sign * 127 * 64 * (2**bits - 1)] * rows


AVX2 = {"sse2", "ssse3", "avx2", "f16c"}
INSTRUCTIONS = {
    "plain": set(),
    "avx2": set(),
    "avx2, row by row": set(),
    "avx512": {"avx512bw"} & isa.FEATURES,
    "avxvnni": {"avxvnni"},
    "dotprod": {"dotprod"},
}


def call_with_dots_spelled_out(v, name, result, *arguments, call=Vectors.call):
    """vpdpbusd and sdot as their manuals define them, for a CPU that lacks them."""
    if "vpdpbusd" not in name and "sdot" not in name:
        return call(v, name, result, *arguments)
    total, left, right = arguments
    in_bytes = ir.VectorType(ir.IntType(8), 4 * result.count)
    wide = ir.VectorType(result.element, in_bytes.count)
    extend_left = v.b.sext if "sdot" in name else v.b.zext
    products = v.b.mul(extend_left(v.b.bitcast(left, in_bytes), wide), v.b.sext(v.b.bitcast(right, in_bytes), wide))
    for first in range(4):
        total = v.b.add(total, v.b.shuffle_vector(products, products, result(list(range(first, wide.count, 4)))))
    return total


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the features are those of x86")
@pytest.mark.parametrize(
    ("instructions", "form"),
    [
        *(("avx2", form) for form in ("4 bits with multipliers", "4 bits, rotated", "8 bits, rotated")),
        *(("avx2, row by row", form) for form in ("4 bits with multipliers", "4 bits, rotated", "5 bits", "6 bits")),
        ("avx512", "6 bits"),
        ("plain", "6 bits"),
        ("avxvnni", "6 bits"),
        pytest.param("dotprod", "4 bits with wide levels", marks=pytest.mark.exhaustive),
    ],
)
def test_other_instructions_give_the_same_bits(products, form, instructions, monkeypatch):
    weight = quantized_weights.random(OUTPUTS, **FORMS[form])
    x = noise(23, weight.shape[1])
    expected = products.multiply(x, products.matrix(weight))
    features = AVX2 & isa.FEATURES | INSTRUCTIONS[instructions] if instructions != "plain" else set()
    monkeypatch.setattr(Vectors, "call", call_with_dots_spelled_out)
    layout = packing.plan(packing.with_byte_levels(weight)).layout
    shape = replace(isa.ISA, rows=2) if "row by row" in instructions else isa.ISA  # as with few registers
    code = native.tile_code(Emitter(layout, shape, features).module())
    tile = Tile(native.Library(code), dots.choose(layout, shape, features))
    monkeypatch.setattr(cpu_instructions, "tile_for", lambda _: tile)
    assert torch.equal(products.multiply(x, products.matrix(weight)), expected)


@pytest.mark.parametrize(
    ("variant", "triple", "cpu", "features", "instructions"),
    [
        ("avx512", "x86_64-linux-gnu", "cascadelake", ["avx512bw", "avx512vnni", "f16c"], ["vpdpbusd", "zmm"]),
        ("avx2", "x86_64-linux-gnu", "alderlake", ["avx2", "avxvnni", "f16c"], ["{vex}", "vpdpbusd", "vpshufb"]),
        ("avx2", "x86_64-linux-gnu", "haswell", ["avx2", "f16c"], ["vpmaddubsw", "vpshufb"]),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", ["neon", "dotprod"], ["sdot", "tbl"]),
    ],
)
def test_each_tile_compiles_to_its_own_instructions(variant, triple, cpu, features, instructions):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    layout = packing.plan(packing.with_byte_levels(quantized_weights.random(1, **FORMS["4 bits, rotated"]))).layout
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    module = Emitter(layout, isa.VARIANTS[variant], features).module()
    assembly = machine.emit_assembly(native.in_registers(module, machine))
    assert [each for each in instructions if each not in assembly] == []


@pytest.mark.parametrize("adds", [False, True])
def test_variant_puts_parts_of_different_formats_side_by_side(adds):
    parts = [quantized_weights.random(21, **FORMS["4 bits"], seed=seed) for seed in (0, 1)]
    parts += [noise(7, 256), quantized_weights.random(15, **FORMS["8 bits, rotated"] | {"inputs": 256})]
    weights = torch.cat([part.double() if torch.is_tensor(part) else exact(part) for part in parts])
    x = noise(31, 256)
    bias = noise(64)
    backend = CpuBackend(torch.float32, threads=2)

    def make(stored):
        return backend.matrix(*parts, bias=bias) if stored.name == "parts" else backend.matrix(*stored.read())

    def function(rows):
        product = ops.linear(rows, "parts", 64)
        return ops.add(ops.split(rows, [64, 192])[0], product) if adds else product

    found = running.run_on_rows(backend, function, x, make=make, parts=None)
    assert_near(found, x.double() @ weights.T + bias + adds * x[:, :64], 1e-2)


@pytest.mark.parametrize("gate", ACTIVATIONS)
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.int16, 1e-3), (torch.bfloat16, 2e-2)])
def test_a_gate_and_biases_work_on_floats_of_any_strides(gate, dtype, share):
    products = CpuBackend(dtype, threads=1)
    gates, ups = noise(2, 512, OUTPUTS).transpose(1, 2) / 10
    bias = noise(2 * OUTPUTS)
    matrix = products.matrix(gates, ups, bias=bias, gate=gate)
    for x in (noise(14, 512), noise(512, 3).T, noise(2, 600)[:, :512].half()):
        expected = ACTIVATIONS[gate](x.float() @ gates.T + bias[:OUTPUTS]) * (x.float() @ ups.T + bias[OUTPUTS:])
        assert_near(products.multiply(x, matrix), expected, share)
    assert products.multiply(noise(0, 512), matrix).shape == (0, OUTPUTS)


def test_fp8_is_widened(products):
    levels = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    stored = (noise(OUTPUTS, 96) * 100).to(torch.float8_e4m3fn)
    weight = Quantized(stored.view(torch.uint8), 8, torch.full((OUTPUTS, 1), 0.5), levels=tuple(levels.tolist()))
    assert_near(products.lookup(torch.arange(OUTPUTS), products.matrix(weight)), stored.float() / 2, 0)


def test_what_the_kernels_would_read_past_is_refused(products):
    matrix = products.matrix(noise(4, 8))
    with pytest.raises(ValueError, match="do not fit"):
        products.multiply(noise(1, 7), matrix)
    with pytest.raises(IndexError, match="outside"):
        products.lookup(torch.tensor([4]), matrix)
    with pytest.raises(ValueError, match="do not make a matrix"):
        products.matrix(noise(4, 8), noise(4, 9))
    with pytest.raises(ValueError, match="do not make a matrix"):
        products.matrix(noise(4, 8), bias=noise(5))
    with pytest.raises(ValueError, match="equal groups"):
        Quantized(torch.zeros(2, 64, dtype=torch.uint8), 4, scales=torch.ones(2, 3))
