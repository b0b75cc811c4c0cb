"""The kernel interface in plain PyTorch, for any device. The fast kernels are checked against it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from bentobelt.kernels.batch import Batch, Span
from bentobelt.kernels.interface import NO_TOKEN, Attention, Capacity, Forward


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class Cache:
    """Each is [slots, kv_heads, dim]."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class AttentionOptions:
    """How queries meet keys."""

    scale: float
    window: int = 0
    chunk: int = 0  # a token sees only those in its own chunk of this many positions
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]: a score that takes weight and gives no value


@dataclass(frozen=True)
class Indices:
    """A Batch on the device."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    wanted: Tensor
    runs: Tensor
    tables: Tensor


class TorchKernels:
    block_size = 16
    run_length = 256

    def __init__(self, dtype: torch.dtype, capacity: Capacity, device: torch.device) -> None:
        self.dtype, self.capacity, self.device = dtype, capacity, device
        self.indices: Indices
        self._runs: list[tuple[slice, int, Tensor]] = []

    def matrix(self, *parts: Tensor, bias: Tensor | None = None, gated: bool = False) -> Matrix:
        weight = torch.cat([part.to(self.device, self.dtype) for part in parts])
        return Matrix(weight, None if bias is None else bias.to(weight), gated)

    def vector(self, values: Tensor) -> Tensor:
        return values.to(self.device, torch.float32, copy=True).contiguous()

    def cache(self, kv_heads: int, key_dim: int, value_dim: int) -> Cache:
        """One block more than the scheduler knows of, where padding rows write."""
        slots = (-(-self.capacity.cache_tokens // self.block_size) + 1) * self.block_size
        return Cache(
            *(torch.empty(slots, kv_heads, dim, dtype=self.dtype, device=self.device) for dim in (key_dim, value_dim))
        )

    def layer(self, attention: Attention) -> tuple[Attention, Cache]:
        return attention, self.cache(attention.kv_heads, attention.dim, attention.dim)

    def embed(self, table: Matrix) -> Tensor:
        return functional.embedding(self.indices.tokens, table.weight)

    def norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x.float(), gain.shape, gain, eps).to(x.dtype)

    def linear(self, x: Tensor, matrix: Matrix, add_to: Tensor | None = None) -> Tensor:
        if add_to is not None:
            return (add_to if matrix.bias is None else add_to + matrix.bias).addmm_(x, matrix.weight.T)
        out = functional.linear(x, matrix.weight, matrix.bias)
        return self.swiglu(out) if matrix.gated else out

    def swiglu(self, both: Tensor) -> Tensor:
        gate, up = both.chunk(2, -1)
        return functional.silu(gate) * up

    def attend(self, qkv: Tensor, layer: tuple[Attention, Cache]) -> Tensor:
        attention, cache = layer
        queries = self.rotate_and_store(qkv, attention, cache)
        return self.paged_attention(queries, cache, AttentionOptions(attention.dim**-0.5, attention.window)).flatten(1)

    def rotate_and_store(self, qkv: Tensor, attention: Attention, cache: Cache) -> Tensor:
        """Returns the queries, [rows, heads, dim]."""

        def prepare(x: Tensor, gain: Tensor | None) -> Tensor:
            x = x.float() if gain is None else functional.rms_norm(x.float(), gain.shape, gain, attention.eps)
            if attention.rotary is not None:
                (cos, sin), (low, high) = attention.rotary[self.indices.positions, None].chunk(2, -1), x.chunk(2, -1)
                x = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
            return x.to(qkv.dtype)

        heads = [attention.heads, attention.kv_heads, attention.kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, attention.dim)).split_with_sizes(heads, 1)
        self.store(prepare(keys, attention.key_gain), values, cache)
        return prepare(queries, attention.query_gain)

    def store(self, keys: Tensor, values: Tensor, cache: Cache) -> None:
        cache.keys[self.indices.slots] = keys.to(self.dtype)
        cache.values[self.indices.slots] = values.to(self.dtype)

    def paged_attention(self, queries: Tensor, cache: Cache, scoring: AttentionOptions) -> Tensor:
        """[rows, heads, dim] against the cache, to [rows, heads, the values' dim]."""
        out = queries.new_empty(*queries.shape[:2], cache.values.shape[2])
        for rows, position, slots in self._runs or self._find_runs():
            keys, values = (part.index_select(0, slots).float() for part in (cache.keys, cache.values))
            grouped = queries[rows].float().unflatten(1, (keys.shape[1], -1))
            scores = torch.einsum("rhgd,thd->hgrt", grouped, keys) * scoring.scale
            if scoring.softcap:
                scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
            seen = torch.arange(len(slots), device=self.device)
            own = seen[position:, None]
            hidden = seen > own
            if scoring.window:
                hidden |= seen <= own - scoring.window
            if scoring.chunk:
                hidden |= seen < own - own % scoring.chunk
            scores = scores.masked_fill(hidden, -torch.inf)
            if scoring.sinks is not None:
                sinks = scoring.sinks.float().view(*scores.shape[:2], 1, 1).expand(*scores.shape[:3], 1)
                scores = torch.cat([scores, sinks], -1)
            out[rows] = torch.einsum("hgrt,thd->rhgd", scores.softmax(-1)[..., : len(slots)], values).flatten(1, 2)
        return out

    def wanted(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.indices.wanted)

    def compile(self, forward: Callable[[], Tensor]) -> Forward:
        @torch.inference_mode()
        def run(spans: Sequence[Span]) -> Tensor:
            self.begin(spans)
            return forward().float()

        return run

    def begin(self, spans: Sequence[Span], into: Tensor | None = None) -> None:
        """Send a step's indices to the device, in one piece. With `into`, equal row counts give equal addresses."""
        batch = Batch.pack(spans, self.block_size, self.run_length)
        arrays = [batch.tokens, batch.positions, batch.slots, batch.wanted, batch.runs.ravel(), batch.tables]
        joined = torch.from_numpy(np.concatenate(arrays, dtype=np.int64))
        joined = joined.to(self.device) if into is None else into[: len(joined)].copy_(joined)
        self.indices, self._runs = Indices(*joined.split_with_sizes([len(array) for array in arrays])), []

    def _find_runs(self) -> list[tuple[slice, int, Tensor]]:
        """Each run's rows, its first position, and the slots of all that it can see."""
        for row, count, position, table in self.indices.runs.view(-1, 4).tolist():
            seen = torch.arange(position + count, device=self.device)
            slots = self.indices.tables[table + seen // self.block_size] * self.block_size + seen % self.block_size
            self._runs.append((slice(row, row + count), position, slots))
        return self._runs


class TorchSampler:
    """Draws tokens where the logits are, and copies only the tokens back."""

    def sample(self, logits: Tensor, draws: NDArray[np.void], masks: NDArray[np.int32]) -> list[int]:
        rows, vocabulary = logits.shape
        joined = torch.from_numpy(np.concatenate([draws.view(np.int32), masks.ravel()])).to(logits.device)
        fields = joined[: rows * 6].view(rows, 6)
        temperature, top_p, min_p, uniform = fields[:, :4].view(torch.float32).split_with_sizes([1] * 4, 1)
        top_k, mask = fields[:, 4:].long().split_with_sizes([1, 1], 1)
        usable = (logits < torch.inf).all(1)
        if len(masks):
            words = joined[rows * 6 :].view(len(masks), -1)[mask[:, 0].clamp(min=0)].masked_fill(mask < 0, -1)
            bits = words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1
            logits = logits.masked_fill(bits.flatten(1)[:, :vocabulary] == 0, -torch.inf)
        top, tokens = logits.max(1, keepdim=True)
        if (sampled := draws[draws["temperature"] > 0]).size:
            weights = ((logits - top) / temperature.masked_fill(temperature == 0, 1)).exp()
            if (filtered := sampled[(sampled["top_k"] > 0) | (sampled["top_p"] < 1)]).size:
                most = min(vocabulary, int(filtered["top_k"].max())) if filtered["top_k"].all() else vocabulary
                best = weights.topk(most).values
                kth = best.gather(1, top_k.clamp(1, most) - 1).masked_fill(top_k == 0, 0)
                weights = weights.masked_fill(weights < kth, 0)
                needed = (best.cumsum(1) < top_p * weights.sum(1, keepdim=True)).sum(1, keepdim=True)
                least = best.gather(1, needed.clamp(max=most - 1)).masked_fill(top_p >= 1, 0)
                weights = weights.masked_fill(weights < least, 0)
            weights = weights.masked_fill(weights < min_p, 0)
            running = weights.cumsum(1)
            # A parallel scan can rise by rounding at a token of no weight, which must still never be drawn.
            passed, drawn = ((running > uniform * running[:, -1:]) & (weights > 0)).max(1, keepdim=True)
            tokens = torch.where(passed & (temperature > 0), drawn, tokens)
        return torch.where(usable & (top[:, 0] > -torch.inf), tokens[:, 0], NO_TOKEN).tolist()
