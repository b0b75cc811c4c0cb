"""The backend for a CPU. `compile` lowers a program once, to instructions that every step replays.

A row's result has the same bits whatever other rows come with it.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bentobelt.graph import nodes
from bentobelt.graph.nodes import KVCache
from bentobelt.kernels.adapters import SiteWeights, pack, stacked
from bentobelt.kernels.batch import KEPT, Span
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.cpu import instructions, lowrank, records, sampling
from bentobelt.kernels.cpu.buffers import Instruction, Rows, padded_width
from bentobelt.kernels.cpu.encoder import CpuEncoder
from bentobelt.kernels.cpu.isa import HAS_FLOAT16, WIDTH, round_up
from bentobelt.kernels.cpu.kv import CpuCache
from bentobelt.kernels.cpu.lowering import Lowering
from bentobelt.kernels.cpu.memory import pages
from bentobelt.kernels.cpu.steps import CurrentStep
from bentobelt.kernels.cpu.weights import KINDS, CpuPacker, Matrix
from bentobelt.kernels.cpu.workspace import Executable, Workspace
from bentobelt.kernels.interface import AttentionOptions, Capacity, Encoder, Forward, LoadedProgram, StepRows
from bentobelt.lowrank import Update

CROWDED_FLOATS = 512  # rows that are a multiple of this apart fall into the same few sets of the L1 cache
MAX_PRODUCT_ROWS = 2048  # that `multiply` runs at once, since the workspace keeps what it has touched


class CpuBackend(CpuPacker):
    block_size = WIDTH
    fuses = True
    device = torch.device("cpu")

    def __init__(self, dtype: torch.dtype, threads: int) -> None:
        super().__init__(dtype)
        self.cache: CpuCache
        self.step: CurrentStep
        self.hidden_states = _empty(0, 0)
        self._workspace = Workspace(threads)
        self._adapter_dtype = torch.float16 if HAS_FLOAT16 and dtype != torch.float32 else torch.float32
        self._sites: dict[Matrix, instructions.Sites] = {}
        self._site_count = 0
        # What has been run alone, with the rows that it is given.
        self._products: dict[Matrix, tuple[Executable, Rows, Rows, bool]] = {}
        self._attentions: dict[tuple[int, int], tuple[Executable, list[Rows]]] = {}

    def allocate(self, caches: Sequence[KVCache], capacity: Capacity) -> CacheLayout:
        self.cache = CpuCache(caches, self.dtype, capacity, self._workspace.thread_pool.threads)
        self.step = CurrentStep(self._workspace, self.cache.layout, capacity)
        self._workspace.reserve(capacity.step_tokens)
        self._attentions.clear()
        self.hidden_states = _empty(0, 0)
        return self.cache.layout

    def compile(self, loaded: LoadedProgram) -> Forward:
        for value, matrix in loaded.matrices.items():
            if isinstance(value, nodes.Linear) and matrix not in self._sites:
                self._sites[matrix] = instructions.Sites(self._site_count, KINDS[self._adapter_dtype])
                self._site_count += len(matrix.sections)
        if (hidden := loaded.program.hidden_width) and not len(self.hidden_states):
            rows = self.cache.capacity.step_tokens
            self.hidden_states = _empty(2 * rows, round_up(hidden, WIDTH)).view(rows, 2, -1)[..., :hidden]
        lowered = Lowering(loaded, self.cache, self._sites, self.hidden_states)
        outside = {lowered.kept: self.hidden_states[:, KEPT]} if hidden else {}
        executable = Executable(self._workspace, lowered.instructions, outside)
        step = self.step
        width = lowered.result.width
        context = self.cache.capacity.context

        def forward(spans: Sequence[Span]) -> Tensor:
            step.begin(spans)
            step.adapt(spans)
            lowered.rotary.fill(step.last_position)
            if (images := step.packed.images) and images.rope_positions is not None:
                lowered.rotary.fill_spare(context, images.rope_positions)
            executable.run(len(step.packed.tokens), outside)
            return torch.from_numpy(executable.result.numpy()[: len(step.packed.logit_rows), :width])

        return forward

    def compile_encoder(self, loaded: LoadedProgram) -> Encoder:
        return CpuEncoder(self._workspace, loaded.program, Lowering(loaded, self.cache if loaded.layers else None, {}))

    def copy_page(self, source: int, target: int) -> None:
        pages = self.cache.pages().numpy()  # torch's own copy would wake its threads
        pages[target] = pages[source]

    def cached_keys(self, layer: int, blocks: Sequence[int]) -> Tensor:
        return self.cache.keys(layer, blocks)

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> Tensor:
        def sites() -> Iterator[SiteWeights]:
            for matrix, own in updates.items():
                a, b = stacked(own)
                a = lowrank.in_panels(a)
                for number, section in enumerate(matrix.sections, self._sites[matrix].first):
                    yield SiteWeights(number, a, b[: section.outputs])
                    a = a[:0]
                    b = b[section.outputs :]

        return pack(sites(), self._site_count, WIDTH, self._adapter_dtype, functools.partial(pages, huge=True))

    def multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        rows, inputs = x.shape
        if inputs != matrix.inputs:  # the kernels check no bounds
            raise ValueError(f"rows of {inputs} do not fit a matrix of {matrix.outputs} by {matrix.inputs}")
        executable, given, result, reads_floats = self._products.get(matrix) or self._prepare_product(matrix)
        is_crowded = reads_floats and rows > 1 and x.stride(0) % CROWDED_FLOATS == 0
        if is_crowded or x.dtype != torch.float32 or x.stride(1) != 1:
            x = _empty(rows, padded_width(given))[:, :inputs].copy_(x)
        out = _empty(rows, round_up(result.width + result.spare, WIDTH))
        for first in range(0, rows, MAX_PRODUCT_ROWS):
            tensors = {given: x[first:], result: out[first:]} if first else {given: x, result: out}
            executable.run(min(MAX_PRODUCT_ROWS, rows - first), tensors)
        return out if out.shape[1] == result.width else out[:, : result.width].contiguous()

    def lookup(self, tokens: Tensor, table: Matrix) -> Tensor:
        numbers = tokens.numpy()
        if len(numbers) and (numbers.min() < 0 or numbers.max() >= table.outputs):
            raise IndexError(f"a token is outside the table's {table.outputs} rows")
        numbers = numbers.astype(np.int32)
        self._workspace.step["tokens"] = numbers.ctypes.data
        embed = instructions.embed(table, scale=1)
        out = _empty(len(numbers), table.inputs)
        Executable(self._workspace, [embed], [embed.out]).run(len(numbers), {embed.out: out})
        return out

    def begin(self, spans: Sequence[Span]) -> StepRows:
        self.step.begin(spans)
        packed = self.step.packed
        return StepRows(*(torch.from_numpy(getattr(packed, name).astype(np.int64)) for name in StepRows._fields))

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        kv_heads, key_dim, value_dim, *_ = self.cache.layout.layers[layer].cache
        rows = len(self.step.packed.tokens)
        heads = queries.shape[1]
        shapes = [tuple(each.shape) for each in (queries, keys, values)]
        fitting = [(rows, heads, key_dim), (rows, kv_heads, key_dim), (rows, kv_heads, value_dim)]
        if heads % kv_heads or shapes != fitting:  # the kernels check no bounds
            raise ValueError(f"queries, keys and values of shapes {shapes} do not fit their step and cache")
        tensors = [each.flatten(1).float().contiguous() for each in (queries, keys, values)]
        if (layer, heads) not in self._attentions:
            q, k, v = (Rows(each.shape[1]) for each in tensors)
            both = instructions.attend(self.cache, layer, [q, k, v], {})
            outside = [q, k, v, both[-1].out]
            self._attentions[layer, heads] = (Executable(self._workspace, both, outside), outside)
        executable, outside = self._attentions[layer, heads]
        out = _empty(rows, heads * value_dim)
        sinks = None if options.sinks is None else options.sinks.float().reshape(heads).contiguous()
        fields = {name: getattr(options, name) for name in ("scale", "softcap", "chunk_size")}
        fields["sinks"] = 0 if sinks is None else sinks.data_ptr()
        executable.run(rows, dict(zip(outside, [*tensors, out], strict=True)), **fields)
        return out.view(rows, heads, value_dim).to(queries.dtype)

    def _prepare_product(self, matrix: Matrix) -> tuple[Executable, Rows, Rows, bool]:
        x = Rows(matrix.inputs)
        linear = instructions.linear(x, matrix)
        products = [each for each in linear if each.code == records.LINEAR]
        result = products[0].out  # any further sections write into the same rows
        reads_floats = any(each.fields["x"] is x for each in products)  # and not a rounded copy
        self._products[matrix] = (Executable(self._workspace, linear, [x, result]), x, result, reads_floats)
        return self._products[matrix]


class CpuSampler:
    """Draws tokens for any model whose logits are on the CPU."""

    def __init__(self, threads: int) -> None:
        self._workspace = Workspace(threads)
        self._logits = Rows(0)
        self._tokens = Rows(1)
        sample = Instruction(records.SAMPLE, self._tokens, {"x": self._logits})
        self._executable = Executable(self._workspace, [sample], [self._logits, self._tokens])
        ranking = Instruction(records.LIKELIEST, self._tokens, {"x": self._logits})
        self._ranking = Executable(self._workspace, [ranking], [self._logits, self._tokens])

    def sample(self, logits: Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> Tensor:
        vocabulary = logits.shape[1]
        self._workspace.reserve(0, sampling.SCRATCH_ROWS * vocabulary)
        tokens = torch.from_numpy(np.empty(len(draws), np.int32))
        fields = {"draws": draws.ctypes.data, "masks": masks.ctypes.data, "mask_stride": masks.strides[0]}
        self._executable.run(len(draws), {self._logits: logits, self._tokens: tokens}, width=vocabulary, **fields)
        return tokens

    def likeliest(self, logits: Tensor, count: int) -> Tensor:
        out = _empty(len(logits), 1 + 2 * count)
        self._ranking.run(len(logits), {self._logits: logits, self._tokens: out}, width=logits.shape[1], top_k=count)
        return out


def _empty(rows: int, width: int) -> Tensor:
    return torch.empty(rows, width, dtype=torch.float32, device="cpu")
