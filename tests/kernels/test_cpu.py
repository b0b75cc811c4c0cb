import os
import random
import subprocess
import sys

import pytest
import torch
from llvmlite import binding, ir

from bentobelt import machine
from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu import isa, tile
from bentobelt.kernels.cpu.backend import CpuKernels
from bentobelt.kernels.interface import Capacity
from bentobelt.models.tuned import TunedDecoder
from tests import tiny

DTYPES = torch.float32, torch.bfloat16, torch.float16


def decoder(model, dtype, threads=2):
    return TunedDecoder(
        model.config, model.state_dict().get, CpuKernels(dtype, Capacity(2048, 512, 512, 8), threads), 512
    )


@pytest.fixture(scope="module")
def model():
    windows = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
    return tiny.build("qwen3", hidden_size=51, head_dim=40, num_attention_heads=6, attention_bias=True, **windows)


@pytest.mark.parametrize("dtype", DTYPES)
def test_variant_is_at_least_as_accurate_as_transformers(model, dtype):
    (text,) = tiny.texts(130)
    exact = tiny.reference(model, text)
    rounded = tiny.reference(tiny.build("qwen3", **model.config.to_dict() | {"model_type": None}).to(dtype), text)
    (ours,) = tiny.chunked_logits(decoder(model, dtype), [text], 128)
    assert (ours - exact).abs().mean() <= max(2e-6, (rounded - exact).abs().mean())
    assert (ours - exact).abs().max() <= max(1e-4, 1.5 * (rounded - exact).abs().max())


@pytest.mark.parametrize("dtype", DTYPES)
def test_variant_gives_a_row_the_same_bits_in_any_batch_chunking_and_thread_count(model, dtype):
    texts, chance = tiny.texts(150, 3, 64, 97, 20), random.Random(0)
    alone = [tiny.chunked_logits(decoder(model, dtype, threads=1), [text], 512)[0] for text in texts]
    for chunk, threads in ((1, 2), (7, 3), (32, 2), (101, 5)):
        prompts = [chance.randint(1, len(text)) for text in texts]
        assert all(map(torch.equal, alone, tiny.chunked_logits(decoder(model, dtype, threads), texts, chunk, prompts)))


@pytest.mark.parametrize("name", [name for name in isa.VARIANTS if name not in (isa.ISA.name, "neon")])
def test_the_other_tile_shapes_pass_too(name):
    """LLVM splits vectors that are too wide for this CPU, and pairs are emulated. Neon has the shape of AVX2."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels", "-k", "test_variant"]
    done = subprocess.run(command, env=os.environ | {"BENTOBELT_CPU_VARIANT": name}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "instruction"),
    [
        ("avx512-bf16", "x86_64-linux-gnu", "znver4", "vdpbf16ps"),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", "zmm"),
        ("avx2", "x86_64-linux-gnu", "haswell", "vfmadd"),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", "fmla"),
    ],
)
def test_each_tile_compiles_to_its_own_instructions(name, triple, cpu, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [tile.I64] * 14), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    tile.Emitter(builder, isa.VARIANTS[name], native_pairs=True).emit(*function.args)
    builder.ret_void()
    target = binding.Target.from_triple(triple).create_target_machine(cpu)
    assert instruction in target.emit_assembly(binding.parse_assembly(str(module)))


def test_stale_nan_in_a_reused_block_reaches_nobody():
    model = tiny.build("llama")
    model.model.embed_tokens.weight[2] = torch.nan
    reused, (text,) = decoder(model, torch.bfloat16), tiny.texts(5)
    assert reused.forward([Span(0, [2] * 64, 0, range(8), 1)]).isnan().all()
    assert tiny.chunked_logits(reused, [text], 2)[0].isfinite().all()


def test_a_step_over_capacity_is_refused(model):
    with pytest.raises(ValueError, match="capacity"):
        decoder(model, torch.float32).forward([Span(0, [5] * 513, 0, range(70), 1)])


def test_a_second_start_loads_the_kernels_from_the_cache(model):
    decoder(model, torch.float32)
    script = "from bentobelt.kernels.cpu import team; team.Team(1); print(sum(team._work.stats.cache_hits.values()))"
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"1"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_containers_cpu_quota_limits_the_threads(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    unlimited = machine.cores(tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.cores(tmp_path) == (expected or unlimited)
