"""What real GPUs would make of the backend's launches. It is a script, since a process that interprets them cannot.

python -m tests.kernels.compile_triton ARCHITECTURE DTYPE   # compiles them, and checks shared memory and spills
python -m tests.kernels.compile_triton traffic             # checks that nothing is compiled after a warm-up
"""

import random
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import KernelInterface, create_function_from_signature

from bentobelt.graph import ops
from bentobelt.graph.nodes import Rotary, Router
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import Span, StateSlots, block_tables
from bentobelt.kernels.cuda import adapters, products
from bentobelt.kernels.cuda.backend import TritonBackend
from bentobelt.kernels.cuda.card import Card
from bentobelt.kernels.cuda.sampling import TritonSampler
from bentobelt.kernels.interface import Capacity
from bentobelt.loading.backends import random_weights
from bentobelt.loading.rounding import rounded
from bentobelt.loading.tuned import TunedDecoder, load_program
from bentobelt.lowrank import Update
from tests.kernels.product_checks import E4M3, UNEVEN, quantized

SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # for one block
CAPACITY = Capacity(cache_tokens=4096, context=4096, step_tokens=1024, sequences=32, state_slots=2)
HEADS = [(32, 8, 128), (16, 2, 256), (16, 2, 512), (64, 8, 64)]  # and KV heads, and dims, of real models
FORMATS = [
    {"bits": 4, "group": 32, "offsets": True, "groups_in_block": 8},  # Q4_K
    {"bits": 5, "group": 32, "offsets": True, "groups_in_block": 8},
    {"bits": 6, "group": 16, "zero": 32, "groups_in_block": 16},
    {"bits": 4, "group": 32, "levels": UNEVEN},
    {"bits": 8, "group": 128, "levels": E4M3},
]


class Launches:
    """Each is noted, under what Triton would compile it for, and is not run."""

    def __init__(self, architecture):
        self.target = GPUTarget("cuda", architecture, 32)
        self.sources = {}
        self._backend = make_backend(self.target)
        self._binders = {}
        mock.patch.object(KernelInterface, "__getitem__", lambda kernel, _: self._launcher(kernel)).start()
        for module in (products, adapters):  # whose self-checks would find no results
            mock.patch.object(module, "passes", return_value=True).start()

    def backend(self, dtype):
        backend = TritonBackend(dtype, torch.device("cpu"))
        backend.card = Card(self.target.arch, processors=48)
        return backend

    def _launcher(self, kernel):
        if kernel not in self._binders:
            self._binders[kernel] = create_function_from_signature(kernel.signature, kernel.params, self._backend)

        def launch(*args, **kwargs):
            bound, specialization, options = self._binders[kernel](*args, **kwargs)
            key = (kernel.__name__, str(specialization), str(options))
            if key not in self.sources:
                options, *parts = kernel._pack_args(self._backend, kwargs, bound, specialization, options)
                shown = {name: value for name, value in bound.items() if re.search("TILE|DIM|BITS|LEVELS", name)}
                self.sources[key] = (ASTSource(kernel, *parts), options, f"{kernel.__name__} {shown}")

        return launch


def decoder_of(backend, layer, width=64, capacity=CAPACITY, make=None):
    program = Program.of_decoder(layer(ops.embed("table", 8, width)))
    return TunedDecoder(load_program(program, random_weights(program), backend, make), backend, capacity)


def step(decoder, lengths, start=0, adapter=None):
    tables = block_tables(decoder, range(128), start)
    decoder.forward([Span(0, [0] * length, start, tables, 1, adapter, StateSlots(0)) for length in lengths])


def attention(heads, kv_heads, dim, window=0):
    def layer(x):
        q, k, v = (
            ops.linear(x, name, count * dim) for name, count in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        rotary = Rotary((0.5,) * (dim // 2))
        q, k = (ops.rope(ops.rms_norm(each, name, 1e-6, dim), dim, rotary) for each, name in ((q, "qn"), (k, "kn")))
        attended = ops.attend(q, k, v, dim, window=window, sinks="sinks" if dim == 64 else None)
        return ops.linear(attended, f"o{window}", x.width)

    return layer


def latent(x):
    return ops.attend_latent(ops.linear(x, "q", 20 * 576), ops.linear(x, "k", 576), 512, 0.1)


def recurrent(x):
    qkv = ops.causal_conv(ops.linear(x, "qkv", 4 * 128), "conv", 4, bias=False, activation="silu")
    dt, beta = (ops.linear(x, name, 2, exact=True) for name in ("dt", "beta"))
    return ops.gated_delta(*ops.split(qkv, [128, 128, 256]), dt, beta, "delta", 128)


def mlp(x):
    x = ops.rms_norm(x, "norm", 1e-6)
    return ops.mul(ops.activation(ops.linear(x, "gate", 64), "silu"), ops.linear(x, "up", 64))


def experts(x):
    routing = ops.route(ops.linear(x, "router", 8, exact=True), Router(top_k=2))
    return ops.weighted_sum(ops.expert_linear(x, routing, "experts.up_proj", 64), routing)


def launch_everything(launches, dtype):
    for layer in (*(attention(*shape) for shape in HEADS), latent, recurrent):
        decoder = decoder_of(launches.backend(dtype), layer)
        for lengths in ([1], [70]):
            step(decoder, lengths)
    step(decoder_of(launches.backend(dtype), attention(*HEADS[0]), capacity=replace(CAPACITY, int8_cache=True)), [1])
    decoder = decoder_of(launches.backend(dtype), mlp, width=4096)
    step(decoder, [1], adapter=decoder.adapter({"up": Update(np.ones((16, 4096), "f"), np.ones((64, 16), "f"))}))
    backend = launches.backend(dtype)
    stacks = [torch.ones(8 * 64, 2048), quantized(8 * 64, inputs=2048, **FORMATS[0])]
    for rows in (1, 70, 600):
        x = torch.ones(rows, 2048, dtype=dtype)
        for form in FORMATS:
            backend.linear(x, backend.matrix(quantized(64, inputs=2048, **form)))
        for stack in stacks:
            backend.expert_linear(x, torch.zeros(rows, 2, dtype=torch.int64), backend.matrix(stack, experts=8))
    TritonSampler().keep_top(torch.ones(2, 150_000), torch.ones(2, 1, dtype=torch.int64), torch.ones(2, 1), 150_000)


def faults(launches):
    for source, options, name in launches.sources.values():
        built = triton.compile(source, launches.target, vars(options))
        with tempfile.NamedTemporaryFile() as cubin:
            cubin.write(built.asm["cubin"])
            cubin.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            spilled = int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
        if spilled or built.metadata.shared > SHARED_BYTES[launches.target.arch]:
            yield f"{name} spills {spilled} bytes, and has {built.metadata.shared} of shared memory"


def compiled_under_traffic():
    launches = Launches(86)
    backend = launches.backend(torch.bfloat16)

    def model(x):
        for layer in (attention(4, 2, 64), recurrent, experts):
            x = ops.linear(layer(x), f"after {layer.__name__}", 64)
        return attention(4, 2, 64, window=33)(x)

    def make(stored):
        parts = stored.read() if stored.is_exact else rounded(stored.read(), 4)
        return backend.matrix(*parts, gate=stored.gate, experts=stored.experts)

    decoder = decoder_of(backend, model, make=make)
    for length in (1, 32, CAPACITY.step_tokens):  # the warm-up's, and the largest step
        step(decoder, [length])
    step(decoder, [1] * 32)  # and two of the graphs
    step(decoder, [16] * 32)
    warm = set(launches.sources)
    chance = random.Random(0)
    for _ in range(60):
        lengths = [1] * chance.randrange(24) + [chance.choice([1, 1, 2, 17, 150, 700])]
        step(decoder, lengths, start=chance.randrange(1000))
    return [name for key, (*_, name) in launches.sources.items() if key not in warm]


if __name__ == "__main__":
    if sys.argv[1] == "traffic":
        found = compiled_under_traffic()
    else:
        noted = Launches(int(sys.argv[1]))
        launch_everything(noted, getattr(torch, sys.argv[2]))
        found = list(faults(noted))
    sys.exit("\n".join(found) or 0)
