import os
import subprocess
import sys

import pytest
from llvmlite import binding

from bentobelt.kernels.cpu import isa, native, tile


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [name for name in isa.VARIANTS if name not in (isa.ISA.name, "neon")])
def test_the_other_tile_shapes_pass_too(name):
    """LLVM splits vectors that are too wide for this CPU, and pairs are emulated. Neon has the shape of AVX2."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "test_variant or test_adapters"]
    command += ["tests/kernels", "tests/loading/test_adapters.py"]
    done = subprocess.run(command, env=os.environ | {"BENTOBELT_CPU_VARIANT": name}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
@pytest.mark.skipif(not isa.IS_X86, reason="an Arm CPU has no variants")
def test_a_cpu_finds_the_kernels_that_another_has_compiled_for_it(tmp_path):
    """The one that compiles may have more features, or fewer."""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "BENTOBELT_CPU_VARIANT": "sse"}
    command = [sys.executable, "-m", "bentobelt.kernels.cpu.precompile"]
    subprocess.run(command, env=environment | {isa.CROSS_COMPILING: "1"}, check=True)
    compiled = set(tmp_path.rglob("*.pickle"))
    program = """
import torch
from bentobelt.kernels.cpu.backend import CpuBackend
backend = CpuBackend(torch.int16, 1)
print(round(backend.multiply(torch.ones(1, 40), backend.matrix(torch.ones(3, 40)))[0, 0].item()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "40\n"
    assert set(tmp_path.rglob("*.pickle")) == compiled


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "features", "instructions"),
    [
        ("avx512-bf16", "x86_64-linux-gnu", "znver4", ["avx512bw", "avx512bf16"], ["vdpbf16ps", "vpdpwssd"]),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", ["avx512bw"], ["zmm", "vpmaddwd"]),
        ("avx2", "x86_64-linux-gnu", "haswell", ["avx2"], ["vfmadd", "vpmaddwd"]),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", [], ["fmla", "smlal"]),
    ],
)
def test_each_tile_compiles_to_its_own_instructions(name, triple, cpu, features, instructions):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu)
    modules = [tile.module(kind, isa.VARIANTS[name], features) for kind in (tile.FLOAT32, tile.PAIRS, tile.SHORTS)]
    assembly = "".join(machine.emit_assembly(native.in_registers(module, machine)) for module in modules)
    assert [each for each in instructions if each not in assembly] == []
