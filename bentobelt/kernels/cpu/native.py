"""Compiling LLVM IR to machine code for this CPU, keeping that in the cache, and loading it."""

from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from llvmlite import binding, ir

from bentobelt.disk_cache import CacheEntry, sources_digest
from bentobelt.kernels.cpu.isa import FEATURES, IS_X86, ISA

SOURCES = ("kernels/cpu/**/*.py", "kernels/adapters.py", "kernels/batch.py", "quantized.py")


class Library:
    """Machine code, whose addresses hold for as long as this lives."""

    def __init__(self, code: bytes) -> None:
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine())
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


_loaded: dict[str, Library] = {}


def cached(name: str, make: Callable[[], bytes]) -> Library:
    """`name` is all that tells it from other code for this CPU. It stays loaded, and threads that race get the same."""
    target = f"{_cpu_and_features()} {ISA.name}"
    tools = f"{numba.__version__} {llvmlite.__version__}"
    code = CacheEntry("kernels", [name, target, tools, sources_digest(*SOURCES)]).get(make)
    return _loaded.setdefault(name, Library(code))


def tile_code(module: ir.Module) -> bytes:
    machine = target_machine()
    return bytes(machine.emit_object(in_registers(module, machine)))


def in_registers(module: ir.Module, machine: Any) -> Any:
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


def target_machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*_cpu_and_features(), opt=2, reloc="pic", jit=True)


def _cpu_and_features() -> tuple[str, str]:
    if IS_X86:
        return "x86-64", ",".join(f"+{feature}" for feature in sorted(FEATURES))
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
