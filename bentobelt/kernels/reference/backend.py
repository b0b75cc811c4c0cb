"""The backend in plain PyTorch. It walks through a program at every step, an operation at a time."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bentobelt.graph import nodes
from bentobelt.graph.nodes import KVCache, Rotary, Value
from bentobelt.kernels.adapters import ANY_ROWS, Segments
from bentobelt.kernels.batch import KEPT, PackedStep, Run, Shape, Span, StepImages, Texts
from bentobelt.kernels.cache_layout import CacheLayout
from bentobelt.kernels.interface import Adapter, AttentionOptions, Capacity, Encoder, Forward, LoadedProgram, StepRows
from bentobelt.kernels.reference import attention, experts, recurrent
from bentobelt.kernels.reference.adapters import DenseAdapter, add_updates
from bentobelt.kernels.reference.cache import LayerCache, token_bytes
from bentobelt.kernels.reference.encoder import PackedTexts, ReferenceEncoder
from bentobelt.kernels.reference.matrices import Matrix
from bentobelt.kernels.reference.products import ACTIVATIONS, TorchProducts
from bentobelt.kernels.transfers import to_device
from bentobelt.lowrank import Update

MAX_PADDING = 2  # a step that is padded for a graph has up to this many times its rows
HOST_ROWS = 2048  # at a time

Alive: TypeAlias = dict[Value, Tensor]


class Indices(NamedTuple):
    """A PackedStep on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    logit_rows: Tensor
    previous_rows: Tensor
    runs: Tensor
    spans: Tensor
    saves: Tensor
    tables: Tensor


class FixedInputs(NamedTuple):
    """For a graph: every step that is padded to the shape has its indices at the same addresses in the tensor."""

    tensor: Tensor
    shape: Shape


class ReferenceBackend(TorchProducts):
    block_size = 16
    fuses = False
    run_length = 256
    segment_length = ANY_ROWS

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self.capacity: Capacity
        self.layout: CacheLayout
        self.caches: list[LayerCache] = []
        self.rotary_tables: dict[Rotary, Tensor] = {}
        self.states: Tensor  # [slots, floats]
        self.hidden_states: Tensor
        self.packed: PackedStep
        self.indices: Indices  # this and the next two are of the step that has begun
        self.shape: Shape
        self.segments = Segments([], [])
        self._runs: list[list[list[int]]] = []
        self._pages: Tensor
        self._fed: Tensor | None = None
        self._images: tuple[Tensor, Tensor] | None = None  # the step's rows of images, and their features
        self._sees_until: Tensor | None = None

    @property
    def spare_page(self) -> int:
        """The last one, where padding rows write. The scheduler does not know of it."""
        return math.ceil(self.capacity.cache_tokens / self.block_size) * len(self.layout.windows)

    def allocate(self, caches: Sequence[KVCache], capacity: Capacity) -> CacheLayout:
        int8 = capacity.int8_cache
        self.caches = []
        self.rotary_tables = {}
        self.states = self.hidden_states = torch.empty(0, device=self.device)
        self.capacity = capacity
        self.layout = CacheLayout.plan(
            caches, partial(token_bytes, dtype=self.dtype, int8=int8), capacity.frees_windows
        )
        page_bytes = self.layout.page_token_bytes * self.block_size
        pages = self._pages = torch.empty(self.spare_page + 1, page_bytes, dtype=torch.uint8, device=self.device)
        self.caches = [LayerCache.within(pages, each, self.block_size, self.dtype, int8) for each in self.layout.layers]
        return self.layout

    def compile(self, loaded: LoadedProgram) -> Forward:
        program = loaded.program
        rows = self.capacity.context + self.capacity.step_tokens  # with the spare ones of `StepImages`
        for rotary in program.rotaries - self.rotary_tables.keys():
            self.rotary_tables[rotary] = rotary.table(0, rows).to(self.device)
        if program.state_size:
            self.states = torch.empty(self.capacity.state_slots, program.state_size, device=self.device)
        if program.hidden_width and not len(self.hidden_states):
            padded = MAX_PADDING * max(self.capacity.step_tokens, self.capacity.sequences, 2)
            self.hidden_states = torch.zeros(padded, 2, program.hidden_width, dtype=self.dtype, device=self.device)
        return self.forward_of(loaded)

    def forward_of(self, loaded: LoadedProgram) -> Forward:
        values = loaded.program.values

        @torch.inference_mode()
        def forward(spans: Sequence[Span]) -> Tensor:
            self.begin(spans)
            return self.run_values(loaded, values, {})[values[-1]].float()

        return forward

    def capture_graphs(self) -> None:
        """It has none."""

    def compile_encoder(self, loaded: LoadedProgram) -> Encoder:
        return ReferenceEncoder(self, loaded)

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def cached_keys(self, layer: int, blocks: Sequence[int]) -> Tensor:
        return self.caches[layer].keys[to_device(np.array(blocks, np.int64), self.device)].flatten(0, 1).float()

    def adapter(self, updates: Mapping[Matrix, Sequence[Update]]) -> Adapter:
        return DenseAdapter(updates, self.dtype, self.device)

    def feed(self, tokens: Tensor) -> None:
        """What a `fed_token` stands for in the next step."""
        self._fed = tokens

    def begin(self, spans: Sequence[Span], into: FixedInputs | None = None) -> StepRows:
        """The step's indices go to the device in one piece."""
        packed = self.packed = PackedStep.pack(
            spans, self.layout, self.block_size, self.run_length, self.capacity.context
        )
        self._begin_images(packed.images)
        self.shape = into.shape if into else packed.shape
        self._runs = packed.runs.tolist()
        if into:
            packed = packed.padded(into.shape, spare_slot=self.spare_page * self.block_size)
        arrays = [getattr(packed, name) for name in Indices._fields]
        joined = to_device(np.concatenate(arrays, None, dtype=np.int64), self.device, into.tensor if into else None)
        pieces = joined.split_with_sizes([each.size for each in arrays])
        self.indices = Indices(*(piece.view(each.shape) for piece, each in zip(pieces, arrays, strict=True)))
        tokens = self.indices.tokens
        if self._fed is not None:
            drawn = self._fed.index_select(0, (-1 - tokens).clamp(min=0)).clamp(min=0)  # NO_TOKEN fails it later
            tokens.copy_(torch.where(tokens < 0, drawn, tokens))
            self._fed = None
        self.segments = Segments.find(spans, self.segment_length)
        return StepRows(tokens, self.indices.positions, self.indices.logit_rows)

    def _begin_images(self, images: StepImages | None) -> None:
        self._images = self._sees_until = None
        if images is None:
            return
        self._images = (to_device(images.rows.astype(np.int64), self.device), torch.cat(list(images.features)))
        self._sees_until = to_device(images.sees_until.astype(np.int64), self.device)
        if images.rope_positions is not None:
            for rotary, table in self.rotary_tables.items():
                if rotary.axes:  # a draft head's own table has none
                    picks = [to_device(each, self.device) for each in rotary.picks(images.rope_positions)]
                    table[self.capacity.context :][: len(images.rows)] = table[tuple(picks)]

    def attention_options(self, value: nodes.Attend, loaded: LoadedProgram) -> AttentionOptions:
        sinks, bias = (loaded.parameters[each] if each else None for each in (value.sinks, value.bias))
        sees_until = self._sees_until if value.sees_whole_images else None
        return AttentionOptions(value.scale, value.softcap, 0, sinks, bias, value.is_cross, sees_until)

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        cache = self.caches[layer]
        cache.write(self.indices.slots[cache.table], keys, values)
        return self.paged_attention(queries, cache, options)

    def paged_attention(self, queries: Tensor, cache: LayerCache, options: AttentionOptions) -> Tensor:
        out = queries.new_empty(*queries.shape[:2], cache.values.shape[3])
        queries = cache.turned(queries.float())
        for run in map(Run._make, self._runs[-1 if options.is_cross else cache.table]):
            first = max(0, run.position + 1 - cache.window) if cache.window else 0
            rows = slice(run.first_row, run.first_row + run.rows)
            own = run.position + torch.arange(run.rows, device=self.device) * (not options.is_cross)
            until = own + 1 if options.sees_until is None else options.sees_until[rows]
            end = run.position + (1 if options.is_cross else run.rows)
            if options.sees_until is not None and self.packed.images:
                end = int(self.packed.images.sees_until[rows.stop - 1])
            seen = torch.arange(first, end, device=self.device)
            blocks = self.indices.tables[run.table_start + seen // self.block_size]
            keys, values = cache.read(blocks, seen % self.block_size)
            out[rows] = attention.causal(queries[rows], keys, values, seen, own, until, cache.window, options)
        return out

    def attend_in_program(self, value: nodes.Attend, loaded: LoadedProgram, inputs: list[Tensor]) -> Tensor:
        queries, *new = (torch.unflatten(each, 1, (-1, value.cache.key_dim)) for each in inputs)
        cache = self.caches[loaded.layers[value]]
        cache.write(self.indices.slots[cache.table], *new)
        if value.only_stores:
            return queries
        return self.paged_attention(queries, cache, self.attention_options(value, loaded))

    def conv(self, value: nodes.CausalConv, x: Tensor, states: Tensor, loaded: LoadedProgram) -> Tensor:
        return recurrent.conv(value, x, states, self.packed, loaded.parameters)

    def scan(self, value: nodes.Scan, inputs: list[Tensor], states: Tensor, loaded: LoadedProgram) -> Tensor:
        return recurrent.scan(value, inputs, states, self.packed, loaded.parameters)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), weight.shape, weight, eps).to(x.dtype)

    def add_updates(self, matrix: Matrix, x: Tensor, out: Tensor, on_logit_rows: bool) -> None:
        """Those of the step's adapters."""
        add_updates(matrix, x, out, self.segments.of_logit_rows if on_logit_rows else self.segments.of_rows)

    def attend_within(
        self, value: nodes.AttendWithin, qkv: list[Tensor], packed: PackedTexts, bias: Tensor | None
    ) -> Tensor:
        return attention.within_texts(value, qkv, packed.texts, packed.positions, bias)

    def run_values(self, loaded: LoadedProgram, values: Sequence[Value], before: Alive) -> Alive:
        """Some of a step's, in order. Returns all that later ones need, of these and of those `before`."""
        program = loaded.program
        alive = dict(before)
        for value in values:
            inputs = [alive[x] for x in value.operands]
            alive[value] = self.compute(value, loaded, inputs, self.indices.tokens, self.indices.positions)
            for dead in [each for each in alive if program.last_readers.get(each) is value]:
                del alive[dead]
        return alive

    def compute(
        self, value: Value, loaded: LoadedProgram, inputs: list[Tensor], tokens: Tensor, positions: Tensor
    ) -> Tensor:
        match value:
            case nodes.Embed(scale=scale):
                return (self.lookup(tokens, loaded.matrices[value]) * scale).to(self.dtype)
            case nodes.Positions(table=table, offset=offset):
                return loaded.parameters[table][positions.clamp(max=value.count - 1) + offset].to(self.dtype)
            case nodes.PreviousHidden():
                return self.hidden_states.flatten(0, 1).index_select(0, self.indices.previous_rows)
        x, *others = inputs
        match value:
            case nodes.Linear():
                return self._linear(value, loaded, *inputs)
            case nodes.ExpertLinear(modules=(module, *_)):
                chosen = others[0].chunk(2, 1)[0].long()
                products = self.expert_linear(x.reshape(-1, module.inputs), chosen, loaded.matrices[value])
                return products.view(len(x), value.width)
            case nodes.OnHost():
                return self._on_host(value, loaded, inputs)
            case nodes.Route():
                return experts.route(value, x, loaded.parameters)
            case nodes.WeightedSum():
                return experts.weighted_sum(*inputs)
            case nodes.CausalConv():
                return self.conv(value, x, self.states[:, loaded.program.states[value] :], loaded)
            case nodes.Scan():
                return self.scan(value, inputs, self.states[:, loaded.program.states[value] :], loaded)
            case nodes.Join(heads=heads):
                return torch.cat([each.unflatten(1, (heads, -1)) for each in inputs], 2).flatten(1)
            case nodes.Scale(by=by):
                return (x * loaded.parameters[by]).to(x.dtype)
            case nodes.Shift(by=by):
                return (x + loaded.parameters[by]).to(x.dtype)
            case nodes.Clamp(low=low, high=high, shift=shift):
                return (x.float().clamp(low, high) + shift).to(x.dtype)
            case nodes.ClampBy(low=lowest, high=highest):
                return x.float().clamp(loaded.parameters[lowest], loaded.parameters[highest]).to(x.dtype)
            case nodes.InsertImages(column=column):
                if self._images is None:
                    return x
                rows, features = self._images
                own = features[:, column : column + value.width].to(x.dtype)
                return x.index_add(0, rows, own) if value.adds else x.index_copy(0, rows, own)
            case nodes.RopeBy(head_dim=dim):
                heads = x.unflatten(1, (-1, others[0].shape[1] // dim, dim))
                return attention.rotated(heads, others[0].unflatten(1, (-1, dim))).flatten(1)
            case nodes.Slice(start=start):
                return x[:, start : start + value.width]
            case nodes.RmsNorm(norm=norm):
                return self.rms_norm(x.reshape(-1, norm.size), loaded.norms[norm].weight, norm.eps).view(x.shape)
            case nodes.Attend():
                return self.attend_in_program(value, loaded, inputs).flatten(1)
            case nodes.Rope(head_dim=dim, rotary=rotary):
                turns = self.rotary_tables[rotary][positions]
                return attention.rotated(x.unflatten(1, (-1, dim)), turns).flatten(1)
            case nodes.Add(scale=scale):
                return torch.add(x, others[0], alpha=scale)
            case nodes.Multiply():
                return x * others[0]
            case nodes.Activate(function=function):
                return ACTIVATIONS[function](x)
            case nodes.Softcap(cap=cap):
                return (torch.tanh(x.float() / cap) * cap).to(x.dtype)
            case nodes.LayerNorm(norm=norm):
                return functional.layer_norm(x.float(), [norm.size], *loaded.norms[norm], norm.eps).to(x.dtype)
            case nodes.LogitRows():
                return x.index_select(0, self.indices.logit_rows)
            case nodes.KeepHidden():
                self.hidden_states[: len(x), KEPT] = x
                return x
        raise NotImplementedError(f"the reference backend has no {type(value).__name__}")

    def _on_host(self, value: Value, loaded: LoadedProgram, inputs: list[Tensor]) -> Tensor:
        """It waits for the device. Rows that only pad the step get zeros."""
        rows = len(self.packed.logit_rows if value in loaded.program.on_logit_rows else self.packed.tokens)
        out = torch.zeros(len(inputs[0]), value.width, dtype=self.dtype, device=self.device)
        for first in range(0, rows, HOST_ROWS):
            own = slice(first, min(rows, first + HOST_ROWS))
            given = Texts.of_rows(torch.cat([each[own].float() for each in inputs], 1).cpu())
            out[own] = to_device(loaded.matrices[value].encode(given).numpy(), self.device)
        return out

    def _linear(self, value: Value, loaded: LoadedProgram, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        matrix = loaded.matrices[value]
        if add_to is not None and not loaded.program.may_overwrite(value, value.inputs[1]):
            add_to = add_to.clone(memory_format=torch.contiguous_format)
        if not self.segments.of_rows:
            return self.linear(x, matrix, add_to)
        out = self.linear(x, Matrix(matrix.parts, gate=None))
        self.add_updates(matrix, x, out, value in loaded.program.on_logit_rows)
        if matrix.gate:
            out = self.gated(out, matrix.gate)
        return out if add_to is None else add_to.add_(out)
