"""Compiling a layout's tile to machine code, keeping that in the cache, and loading it."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import llvmlite
from llvmlite import binding, ir

from bentobelt.disk_cache import CacheEntry, sources_digest
from bentobelt.kernels.cpu.isa import FEATURES, ISA, Isa
from bentobelt.kernels.cpu.quantized import dots
from bentobelt.kernels.cpu.quantized.emitter import Emitter
from bentobelt.kernels.cpu.quantized.layout import Layout

AVX512_LANES = 16


@dataclass(frozen=True)
class Tile:
    multiply: int  # the addresses of its two functions
    look_up: int
    dot: dots.Dot
    owner: Any = field(repr=False)  # of their memory


@functools.cache
def tile_for(layout: Layout) -> Tile:
    """For this CPU. It stays loaded."""
    facts = f"{layout} {ISA} {sorted(FEATURES)} {llvmlite.__version__} {sources_digest('kernels/cpu/**/*.py')}"
    code = CacheEntry("tiles", [facts]).get(lambda: machine_code(layout, ISA, FEATURES))
    return load(code, dots.choose(layout, ISA, FEATURES))


def machine_code(layout: Layout, isa: Isa, features: Collection[str]) -> bytes:
    """For this CPU, choosing among the instructions of `features` alone."""
    machine = _host(isa)
    return bytes(machine.emit_object(optimized(Emitter(layout, isa, features).module(), machine)))


def optimized(module: ir.Module, machine: Any) -> Any:
    """Only variables are made registers, and constants folded. Further passes would undo the order that is written."""
    parsed = binding.parse_assembly(str(module))
    parsed.triple = machine.triple
    parsed.data_layout = str(machine.target_data)
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    return parsed


def load(code: bytes, dot: dots.Dot) -> Tile:
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _host(ISA))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return Tile(engine.get_function_address("multiply"), engine.get_function_address("look_up"), dot, engine)


def _host(isa: Isa) -> Any:
    features = binding.get_host_cpu_features().flatten()
    if isa.lanes < AVX512_LANES and "avx512f" in FEATURES:  # a narrower variant was asked for, so be such a CPU
        features += ",-avx512f"
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(binding.get_host_cpu_name(), features, opt=2, reloc="pic", jit=True)
