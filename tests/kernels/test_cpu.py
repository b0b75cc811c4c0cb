import os
import random
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from llvmlite import binding, ir

from bentobelt import machine
from bentobelt.kernels.batch import Span
from bentobelt.kernels.cpu import isa, team, tile
from bentobelt.kernels.cpu.backend import CpuKernels
from bentobelt.kernels.interface import Capacity
from bentobelt.models.tuned import TunedDecoder
from tests import tiny

DTYPES = torch.float32, torch.bfloat16, torch.float16, torch.int16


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
    copy = tiny.build("qwen3", **model.config.to_dict() | {"model_type": None})
    rounded = tiny.reference(copy.to(dtype if dtype.is_floating_point else torch.float16), text)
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


def int16_products(rows, weight):
    """rows @ weight.T, with the rows coming in as embeddings."""
    kernels = CpuKernels(torch.int16, Capacity(64, 64, 64, 1), 2)
    table, matrix, span = (
        kernels.matrix(rows),
        kernels.matrix(weight),
        Span(0, range(len(rows)), 0, range(8), len(rows)),
    )
    return kernels.compile(lambda: kernels.linear(kernels.wanted(kernels.embed(table)), matrix))([span]).clone()


@pytest.mark.parametrize("depth", [1, 2, 3, 577, 28_672])
@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_variant_never_overflows_integer_sums_even_of_a_row_with_itself(depth, size):
    noise = torch.randn(4, depth, generator=torch.Generator().manual_seed(depth))
    spike, ones = torch.eye(1, depth), torch.ones(1, depth)
    rows = size * torch.cat([noise, noise.sign(), noise**5, noise + 1e4 * spike, ones, -ones, spike, -spike, 0 * ones])
    lengths = rows.double().norm(dim=1)
    error = (int16_products(rows, rows) - rows.double() @ rows.double().T).abs()
    # Each entry is off by at most half a step, and the left rows are rounded twice.
    assert (error <= 1.5 * depth**0.5 / 32_767 * torch.outer(lengths, lengths)).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_variant_passes_on_what_is_not_finite_through_integers_to_its_own_sums_alone(bad):
    rows = torch.ones(3, 40)
    rows[1, 7] = bad
    assert int16_products(rows, rows).isfinite().tolist() == [[True, False, True], [False] * 3, [True, False, True]]


@pytest.mark.parametrize("name", [name for name in isa.VARIANTS if name not in (isa.ISA.name, "neon")])
def test_the_other_tile_shapes_pass_too(name):
    """LLVM splits vectors that are too wide for this CPU, and pairs are emulated. Neon has the shape of AVX2."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels", "-k", "test_variant"]
    done = subprocess.run(command, env=os.environ | {"BENTOBELT_CPU_VARIANT": name}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "features", "instructions"),
    [
        ("avx512-bf16", "x86_64-linux-gnu", "znver4", ["avx512bw", "avx512bf16"], ["vdpbf16ps", "vpdpwssd"]),
        ("avx512", "x86_64-linux-gnu", "skylake-avx512", ["avx512bw"], ["zmm", "vpmaddwd"]),
        ("avx2", "x86_64-linux-gnu", "haswell", ["avx2"], ["vfmadd", "vpmaddwd"]),
        ("neon", "aarch64-linux-gnu", "neoverse-n1", [], ["fmla"]),
    ],
)
def test_each_tile_compiles_to_its_own_instructions(name, triple, cpu, features, instructions):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [tile.I64] * 14), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    tile.Emitter(builder, isa.VARIANTS[name], features).emit(*function.args)
    builder.ret_void()
    target = binding.Target.from_triple(triple).create_target_machine(cpu)
    assembly = target.emit_assembly(binding.parse_assembly(str(module)))
    assert [each for each in instructions if each not in assembly] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int16])
def test_stale_nan_in_a_reused_block_reaches_nobody(dtype):
    model = tiny.build("llama")
    model.model.embed_tokens.weight[2] = torch.nan
    reused, (text,) = decoder(model, dtype), tiny.texts(5)
    assert reused.forward([Span(0, [2] * 64, 0, range(8), 1)]).isnan().all()
    assert tiny.chunked_logits(reused, [text], 2)[0].isfinite().all()


def test_a_step_over_capacity_is_refused(model):
    with pytest.raises(ValueError, match="capacity"):
        decoder(model, torch.float32).forward([Span(0, [5] * 513, 0, range(70), 1)])


START = """
from bentobelt.kernels.cpu import team
team.Team(1)
print(sum(team.compiled_work().stats.cache_hits.values()))
"""


def test_a_second_start_loads_the_kernels_from_the_cache_and_a_damaged_one_is_rebuilt(model, tmp_path):
    def cache_hits():
        variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        return int(subprocess.check_output([sys.executable, "-c", START], env=variables))

    decoder(model, torch.float32)
    shutil.copytree(machine.cache_folder() / "kernels", tmp_path / "bentobelt/kernels")
    assert cache_hits() == 1
    for file in tmp_path.rglob("*.nbc"):
        file.write_bytes(file.read_bytes()[:1000])
    assert [cache_hits(), cache_hits()] == [0, 1]


def test_a_teams_helpers_end_while_a_forked_child_lives():
    before = set(threading.enumerate())
    helped = team.Team(3)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=helped._board[team.PIPE // 8 :][:2].tolist()):
        del helped
        assert set(threading.enumerate()) <= before
